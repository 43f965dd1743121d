"""Changes the file of stored tunings, which other processes may be reading and changing too."""

import json
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from numbasoftmax.gpu.runtime import tunings
from numbasoftmax.gpu.runtime.tunings import Kind, Tuning
from numbasoftmax.lab.files import locked, write_whole
from numbasoftmax.ops.dispatch import forget_plans


@contextmanager
def changing() -> Iterator[dict[Kind, Tuning]]:
    """All the tunings, to change in place. A damaged file is set aside, and a newer one refused."""
    file = tunings.path()
    with locked(file.parent):
        try:
            before = tunings.read(file)
        except tunings.Damaged as error:
            kept = file.rename(file.with_suffix(f".damaged-{uuid.uuid4().hex[:8]}.json"))
            warnings.warn(f"{error}. It is kept as {kept.name}.", stacklevel=1)
            before = {}
        yield (after := dict(before))
        if after != before:
            entries = [kind._asdict() | tuning._asdict() for kind, tuning in after.items()]
            text = json.dumps({"format": tunings.FORMAT, "tunings": entries}, indent=1)
            write_whole(file, f"{text}\n".encode())
    forget_plans()


def replace_tuning(call: Kind, tuning: Tuning | None) -> None:
    """Store a search's result, in place of every entry that served such a call until now."""
    with changing() as stored:
        for kind in [kind for kind in stored if kind.serves(call)]:
            del stored[kind]
        if tuning:
            stored[call] = tuning
