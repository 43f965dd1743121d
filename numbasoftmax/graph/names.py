"""Moved to `nodes`."""

from .nodes import argument_name, identifier, result_names, unused

__all__ = ["argument_name", "identifier", "result_names", "unused"]
