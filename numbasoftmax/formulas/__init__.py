"""What the library computes: each operation once, in NumPy, for both devices.

Positional arguments are rows and keyword-only ones are row values, as in `rowwise`. Masks, lengths,
causal and offsets are options of a call, so no formula mentions them. `reference.py` has the
independent definitions that these are checked against.
"""
