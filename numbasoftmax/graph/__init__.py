"""From a formula to the rounds that compute it. Nothing here knows a device.

    tracing     runs the formula once, and records a `Graph` of `nodes`
    gradients   turns a graph into that of its gradient
    lowering    turns the softmax family into peaks, and sums under them
    rounds      groups the reductions that can share an exchange, into an `Operation`
    source      writes nodes out as Python, for each device's generator

`primitives` is the table that they share, and `evaluate` runs a graph in NumPy.
"""
