"""Pure functions from a job and a card to the launches that run it. Each file uses those above it.

plan.py        the facts of a card, a `Plan`, and `forced`
access.py      how a job's operands can be loaded, and what its rows demand of a card
select.py      what selection adds to all of the below
sizes.py       the counts and the bytes that follow from a plan
held.py        launch shapes: threads per row, cluster size and so on, for rows in registers
chunked.py     those for rows that are parked, streamed or split
shapes.py      those for the other strategies
planner.py     the rules that choose a strategy
argument.py    a kernel's argument
constants.py   its settings
schedules.py   each strategy's kernels and grids
program.py     all of that together

Thresholds count registers and bytes, not columns, so that one serves every type, operation and
axis. They come from sweeps on an H100 and an H200. A figure such as "1.25 times as long without"
is of the benchmark's recorded cases on an H200, with that one path turned off.
"""
