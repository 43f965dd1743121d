"""Moved."""

from numbasoftmax.lab.workbench.tuning import replace_tuning as replace_tuning
