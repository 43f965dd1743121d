"""Run notebooks and store them with their outputs: `python notebooks/store.py [NOTEBOOK ...]`.

Each output is headed by a note that it is stored, and from where. Running the cell clears both.
"""

import argparse
import os
import sys
import tempfile
from html import escape
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

from numbasoftmax.lab.devices import open_device

STORED = "Stored output, from"


def run(path: Path) -> nbformat.NotebookNode:
    notebook = nbformat.read(path, 4)
    with tempfile.TemporaryDirectory() as data:  # your own tunings are neither used nor changed
        variables = os.environ | {"NUMBASOFTMAX_DATA_DIR": data, "NUMBASOFTMAX_QUIET": "1"}
        NotebookClient(notebook, timeout=600, record_timing=False).execute(env=variables)
    return notebook


def stamp(notebook: nbformat.NotebookNode, hardware: str) -> None:
    text = f"{STORED} {hardware}. Run the cell for your own."
    data = {
        "text/plain": text,
        "text/html": f'<small style="color: #787878">{escape(text)}</small>',
    }
    for cell in notebook.cells:
        if cell.get("outputs"):
            cell.outputs.insert(0, nbformat.v4.new_output("display_data", data))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, help="default: all of them")
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="default: in place")
    options, failed = parser.parse_args(), False
    for path in options.notebooks or sorted(Path(__file__).parent.glob("*.ipynb")):
        try:
            notebook = run(path)
        except CellExecutionError as error:
            print(f"{path} failed, and is not stored:\n{error}", file=sys.stderr)
            failed = True
            continue
        stamp(notebook, open_device("cpu" if path.stem.endswith("_cpu") else None).name)
        (folder := options.out or path.parent).mkdir(parents=True, exist_ok=True)
        nbformat.write(notebook, folder / path.name)
        print(f"Stored {folder / path.name}", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
