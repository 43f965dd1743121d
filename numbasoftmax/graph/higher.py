"""Moved to `gradients`."""

from .gradients import seeds_of, smoothed, tangent

__all__ = ["seeds_of", "smoothed", "tangent"]
