"""One table from the names of NumPy, SciPy and PyTorch to what the graph has.

`@spelt` enters a function under its names. A function is written once, in those before it, and
serves as a method too. `np` names are NumPy's and SciPy's, and `torch` names are those of `torch`,
`torch.nn.functional`, `torch.special` and `torch.linalg`. Only NumPy is imported.
"""

from . import functional, places  # noqa: F401  (which fill the table, as the others do)
from .arrays import stop_gradient
from .reductions import positions
from .subscripts import get_item, set_item
from .table import attribute, call, find

__all__ = ["attribute", "call", "find", "get_item", "positions", "set_item", "stop_gradient"]
