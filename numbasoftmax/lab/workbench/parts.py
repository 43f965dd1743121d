"""Moved."""

from numbasoftmax.lab.workbench.library import library_parts as library_parts
