"""Run notebooks and store them with their outputs: `python notebooks/store.py [NOTEBOOK ...]`.

Each output is headed by a note that it is stored, and from where. Running the cell clears both.

Times are only right if one notebook runs at a time. So with enough cores they first rehearse all at
once, which does their imports and most of their compiling.
"""

import argparse
import asyncio
import os
import sys
import tempfile
import time
from html import escape
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError

from numbasoftmax.lab.devices import cores, open_device

STORED = "Stored output, from"
FAILURES = (CellExecutionError, CellTimeoutError, DeadKernelError)
FORGET = "from numbasoftmax import lab; lab.forget_tunings(); get_ipython().reset()"


async def rehearse(client: NotebookClient, variables: dict[str, str]) -> None:
    """It leaves the kernel running, with nothing defined and nothing tuned."""
    try:
        await client.async_execute(cleanup_kc=False, env=variables)
        await client.kc.execute(FORGET, silent=True, reply=True)
    except FAILURES:  # perhaps only for want of memory, beside the others
        await client.km.restart_kernel(now=True)


def stamp(notebook: nbformat.NotebookNode, hardware: str) -> None:
    text = f"{STORED} {hardware}. Run the cell for your own."
    data = {
        "text/plain": text,
        "text/html": f'<small style="color: #787878">{escape(text)}</small>',
    }
    for cell in notebook.cells:
        if cell.get("outputs"):
            cell.outputs.insert(0, nbformat.v4.new_output("display_data", data))


async def store(paths: list[Path], out: Path | None, variables: dict[str, str]) -> bool:
    """Whether all of them ran."""
    clients = [NotebookClient(nbformat.read(p, 4), timeout=600, record_timing=False) for p in paths]
    start, stored = time.perf_counter(), 0
    if 1 < len(paths) <= cores():
        await asyncio.gather(*(rehearse(client, variables) for client in clients))
        print(f"Rehearsed, at {time.perf_counter() - start:.0f} s", flush=True)
    for path, client in zip(paths, clients, strict=True):
        try:
            notebook = await client.async_execute(env=variables)
        except FAILURES as error:
            print(f"{path} failed, and is not stored:\n{error}", file=sys.stderr)
            continue
        stamp(notebook, open_device("cpu" if path.stem.endswith("_cpu") else None).name)
        (folder := out or path.parent).mkdir(parents=True, exist_ok=True)
        nbformat.write(notebook, folder / path.name)
        print(f"Stored {folder / path.name}, at {time.perf_counter() - start:.0f} s", flush=True)
        stored += 1
    return stored == len(paths)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, help="default: all of them")
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="default: in place")
    options = parser.parse_args()
    paths = options.notebooks or sorted(Path(__file__).parent.glob("*.ipynb"))
    with tempfile.TemporaryDirectory() as data:  # your own tunings are neither used nor changed
        quiet = {"NUMBASOFTMAX_QUIET": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        variables = os.environ | quiet | {"NUMBASOFTMAX_DATA_DIR": data}
        return not asyncio.run(store(paths, options.out, variables))


if __name__ == "__main__":
    sys.exit(main())
