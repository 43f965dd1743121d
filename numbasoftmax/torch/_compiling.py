"""Import this only while compiling: its decorators load the compiler, which takes seconds.

The compiler runs these functions once, as it traces, and puts nothing of them in its graph.
"""

import uuid
from collections.abc import Callable
from typing import Any

import torch

from .. import torch_private

_SIZES = "size", "stride", "storage_offset", torch.ops.aten.sym_size.int


@torch.compiler.assume_constant_result
def has_memory_budget() -> bool:
    """Whether the compiler is asked to save fewer activations, everywhere or in this region."""
    region = torch.fx.traceback.get_current_meta().get("custom", {})
    return torch_private.find("memory_budget") < 1 or any("memory_budget" in str(k) for k in region)


@torch.compiler.assume_constant_result
def call_while_tracing(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


# In compiled code a `Logits` holds the real product, so a use that the compiler does not show to it
# is right too. These take that product out of the graph again, unless something reads it.


@torch.compiler.assume_constant_result
def current_graph() -> tuple[str, int, bool]:
    """A name for the graph being traced, its number of nodes, and whether another will call it."""
    output = torch_private.translator().output
    if _drop_unread not in output.register_finalizer_fns:
        output.add_graph_finalizer(_drop_unread)
    graph = output.current_tracer.graph
    name = vars(graph).setdefault("numbasoftmax_name", uuid.uuid4().hex)
    return name, len(graph.nodes), output.current_tracer.parent is not None


@torch.compiler.assume_constant_result
def mark_as_unread(start: int) -> None:
    """The nodes from `start` on make logits. The tensor before them is empty, and of that shape."""
    nodes = list(torch_private.translator().output.current_tracer.graph.nodes)
    empty = [node for node in nodes[:start] if _is_tensor(node)][-1]
    for node in filter(_is_tensor, nodes[start:]):
        node.meta["numbasoftmax_empty"] = empty


def _is_tensor(node: torch.fx.Node) -> bool:
    return node.op != "placeholder" and isinstance(node.meta.get("example_value"), torch.Tensor)


def _drop_unread(module: torch.fx.GraphModule) -> None:
    """Logits that only leave the graph do so as an empty tensor, and are lazy again outside."""
    output = module.graph.output_node()
    for node in reversed(module.graph.nodes):
        if empty := node.meta.pop("numbasoftmax_empty", None):
            if not torch.compiler.is_exporting():
                output.replace_input_with(node, empty)
            if not node.users:
                module.graph.erase_node(node)
    for node in module.graph.find_nodes(op="placeholder"):
        is_lazy = type(node.meta["grapharg"].example).__qualname__ == "LazyLogits"
        if is_lazy and any(
            user.op != "output" and user.target not in _SIZES for user in node.users
        ):
            raise RuntimeError(
                "torch.compile would read lazy logits that were passed in, without making them: "
                "pass logits.view_as(logits), which are real"
            )
    module.recompile()
