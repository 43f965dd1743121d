"""Pure functions from a job and a card to the launches that run it. Each file uses those above it.

plan.py      the facts of a card, a `Plan`, and `forced`
access.py    how a job's operands can be loaded, and what its rows demand of a card
shapes.py    for each strategy: threads per row, cluster size, rows per block and so on
planner.py   the rules that choose a strategy
program.py   a plan's launches: each kernel's settings, its argument and its grid

Thresholds count registers and bytes, not columns, so that one serves every type, operation and
axis. They come from sweeps on an H100 and an H200. A figure such as "1.25 times as long without"
is of the benchmark's recorded cases on an H200, with that one path turned off.
"""
