"""Moved."""

from numbasoftmax.lab.workbench.comparing import costs as costs
from numbasoftmax.lab.workbench.comparing import draw_costs as draw_costs
