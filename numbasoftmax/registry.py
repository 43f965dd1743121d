"""Serves `torch/_replay.py` until that is deleted."""

from typing import Any

PLAN_CACHES: list[Any] = []
