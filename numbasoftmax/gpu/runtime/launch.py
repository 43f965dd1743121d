"""Add a job to a launcher, on a GPU that is real or simulated."""

from collections.abc import Sequence
from typing import Any

from ..._shortcuts import shortened
from ...job import Job, Scalars
from ...launcher import Array, Launcher, launcher_of
from ..planning.access import Placed
from ..planning.plan import NO_OVERRIDES, Overrides, overridden
from ..planning.program import Program
from .memory import device, in_order
from .tunings import program_for

ALIGNMENT = 16  # the bytes of the widest load. A plan is for one remainder of each address


def add_launch(
    launcher: Launcher, job: Job, arrays: Sequence[Array], others: Sequence[Any], scalars: Scalars
) -> None:
    """Plan a job, and add the lines that queue it on the stream of its first array.

    `others` are the operands that follow the arrays, each as an integer.
    """
    first = arrays[0].origin or arrays[0]
    kind, gpu = first.layout.kind, device(first.device)
    if hasattr(gpu, "owner"):  # a real card may have several contexts
        gpu = gpu.owner(kind.stream(first.example))
    launcher.require_same(overridden)
    starts = [start % ALIGNMENT for start in others[: len(others) - job.numbers]]
    remainders = (*[array.remainder(ALIGNMENT) for array in arrays], *starts)
    if (overrides := overridden.get()) is NO_OVERRIDES:
        program = shortened((_program, job.operation), _program, job, remainders, gpu)
    else:
        program = _program(job, remainders, gpu, overrides)
        launcher.is_general = False  # a trial of launch shapes must see each plan

    values = [launcher.once("stream", kind.stream, first), "0"]
    if program.scratch:
        layout = first.whole._replace(dtype="uint8", shape=(program.scratch,), strides=(1,))
        allocate = launcher.later("allocate", kind.allocator, layout, first.whole)
        values[1] = launcher.new_array(
            "scratch", f"{allocate}({first.name})", first, layout
        ).address
    values += [array.address for array in arrays]
    values += map(launcher.text, others)
    if program.numbers and launcher_of(scalars):
        given = launcher.call(tuple.__new__, Scalars, tuple(scalars))  # quicker than `Scalars(...)`
        values.append(f"*{launcher.constant(program.numbers, 'numbers')}({given})")
    elif program.numbers:
        values.append(f"*{launcher.constant(program.numbers(scalars), 'numbers')}")

    origins = list({each.name: each for each in (a.origin or a for a in arrays)}.values())
    indent = ""
    if any(each.layout.kind is not kind or not kind.has_current_stream for each in origins[1:]):
        layouts = [each.layout for each in origins]
        launcher.add(f"with {launcher.call(in_order, origins, layouts)}:")
        indent = "    "
    # If the stream is now another context's, nothing is queued, and the call needs another plan.
    queue = launcher.later("queue", gpu.launcher, program)
    launcher.add(f"{indent}if {queue}([{', '.join(values)}]): {launcher.otherwise}")


def _program(
    job: Job, remainders: tuple[int, ...], gpu: Any, overrides: Overrides = NO_OVERRIDES
) -> Program:
    return program_for(Placed(job, remainders), gpu, overrides)
