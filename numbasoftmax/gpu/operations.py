"""The operations that were written by hand, under the names that a `Request` gives."""

from ..registry import Registry

OPERATIONS = Registry()
