"""Batch-invariant mode: a row's bits do not depend on the rows that come with it."""

from .dispatch import forget_plans

enabled = False


def set_batch_invariant(on: bool) -> bool:
    """Turn the mode on or off for the whole process, and return the setting before.

    >>> before = set_batch_invariant(True)
    >>> set_batch_invariant(before)
    True
    """
    global enabled
    if on not in (True, False):
        raise TypeError(f"the setting is {on!r}, but must be True or False")
    before, enabled = enabled, bool(on)
    if before != enabled:
        forget_plans()
    return before
