"""The command line: `numbasoftmax bench`, `figures` and `notebooks`."""

import argparse
import io
import os
import re
import shutil
import sys
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path

from numbasoftmax import __version__
from numbasoftmax.gpu.planning.plan import CARDS
from numbasoftmax.lab import results
from numbasoftmax.lab.bench import pages, run, suites
from numbasoftmax.lab.devices import NoDevice, open_device
from numbasoftmax.lab.results import locked, one_line

NO_PLOTS = "Plots need matplotlib: pip install matplotlib"
FOLDER = Path("figures")
QUICK_FOLDER = FOLDER / "quick"  # so that a first look leaves a checkout's records alone


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a name's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return int(options.command(options))
    except (ValueError, OSError, NoDevice) as error:
        message = error if isinstance(error, NoDevice) else one_line(str(error))
        print(f"numbasoftmax: {message}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("numbasoftmax: interrupted; every finished case is saved", file=sys.stderr)
        return 130


def bench(options: argparse.Namespace) -> int:
    """Check and time the kernels on this machine, beside the copy limit and the peers."""
    if options.key is not None and not options.logits:
        raise ValueError("--key picks an array of a file of logits, but no file is named")
    chosen = [suites.of_file(options.logits, options.key)] if options.logits else []
    chosen += suites.named(options.suite or [])
    chosen = chosen or suites.named(["standard" if options.match else "quick"])
    quick = [suite.name for suite in chosen] == ["quick"]
    out = options.out or (QUICK_FOLDER if quick else FOLDER)
    if options.as_card:
        if options.device == "cpu":
            raise ValueError("--as-card is for a GPU, but the device is the CPU")
        os.environ["NUMBASOFTMAX_AS_CARD"] = options.as_card  # which the workers inherit
    device = open_device("gpu" if options.as_card else options.device)
    if not (work := suites.select(chosen, device.kind, options.match, device)):
        raise ValueError(f"no case's name matches {options.match!r}")
    store = results.Store(out / "data", device.name)
    store.add([])  # an unwritable folder should fail now, not after the compiling
    print(f"numbasoftmax {__version__} on {device.name}", flush=True)
    if not options.device and device.kind == "cpu" and shutil.which("nvidia-smi"):
        print("The GPU cannot be used: --device gpu says why.", flush=True)
    if options.only != "measure":
        run.compile_ahead(work, device, peers=not options.no_peers)
    if options.only == "compile":
        return 0
    commit = options.commit or run.checkout_commit()
    rows = list(run.benchmark(work, device, store, peers=not options.no_peers, commit=commit))
    print(pages.summary(rows) if quick else f"\n{pages.report(rows)}", end="\n\n")
    plots = bool(find_spec("matplotlib"))
    with locked(out):  # so the last run to write has read every other's results
        outcome = pages.write_machine(results.read(store.path), out, plots)
    _report({store.path: True} | outcome)
    if quick:
        print('For more cases: numbasoftmax bench --suite all, or make run ARGS="--suite all"')
    if not plots:
        print(NO_PLOTS)
    ours = [row for row in rows if row.contender in (results.OURS, results.IN_PLACE)]
    return any(row.status in ("wrong", "failed") for row in ours)


def figures(options: argparse.Namespace) -> int:
    """Redraw the figures and tables from the results in FOLDER/data. It needs no GPU."""
    if not find_spec("matplotlib"):
        raise ValueError(NO_PLOTS)
    with locked(out := options.out):
        folder = out / "data"
        if not any(folder.glob("*.csv")):
            print(f"No results in {folder}: drawing those that come with the library.")
            folder = results.recorded()
        if not (rows := results.read_folder(folder)):
            raise ValueError("there are no results yet: run `numbasoftmax bench`")
        _report(pages.write_all(rows, out))
    return 0


def notebooks(options: argparse.Namespace) -> int:
    """Copy the notebooks into FOLDER. It overwrites nothing."""
    packaged = Path(__file__).with_name("notebooks")
    home = packaged if packaged.is_dir() else Path(__file__).parents[1] / "notebooks"
    options.folder.mkdir(parents=True, exist_ok=True)
    for notebook in sorted(home.glob("*.ipynb")):
        path = options.folder / notebook.name
        try:
            with path.open("xb") as file:
                file.write(notebook.read_bytes())
        except FileExistsError:
            print(f"Kept {path}, which was there already")
        else:
            print(f"Wrote {path}")
    return 0


def _report(outcome: pages.Outcome) -> None:
    for path, written in outcome.items():
        kept = f"Kept {path}, which is yours or has your edits: move it, or choose another --out"
        print(f"Wrote {'the plot ' if path.suffix == '.png' else ''}{path}" if written else kept)


def _pattern(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("numbasoftmax", description="The softmax family, in Numba.")
    parser.add_argument("--version", action="version", version=f"numbasoftmax {__version__}")
    commands = parser.add_subparsers(required=True, metavar="{bench,figures,notebooks}")

    def command(function: Callable[[argparse.Namespace], int]) -> Callable[..., object]:
        words = function.__doc__
        sub = commands.add_parser(function.__name__, help=words, description=words)
        sub.set_defaults(command=function)
        return sub.add_argument

    command(notebooks)("folder", type=Path, metavar="FOLDER")
    command(figures)(
        "--out", type=Path, default=FOLDER, metavar="FOLDER", help=f"default: {FOLDER}"
    )
    add = command(bench)
    add("--out", type=Path, metavar="FOLDER", help=f"default: {FOLDER}; for quick, {QUICK_FOLDER}")
    formats = "a .npy, .npz, .pt or .safetensors file to time, in place of the suites"
    add("logits", nargs="?", type=Path, metavar="LOGITS", help=formats)
    add("--key", metavar="NAME", help="which array of LOGITS, if it has several")
    add("--device", choices=("cpu", "gpu"), help="default: the GPU if there is one")
    names = [*suites.SUITES, *suites.GROUPS]
    add("--suite", action="append", choices=names, help="default: quick; with --match, standard")
    add("--match", type=_pattern, default="", metavar="REGEX", help="only cases so named")
    add("--no-peers", action="store_true", help="only the library, beside the copy limit")
    add("--as-card", choices=CARDS, help="run an older card's plans: their cost, not its speed")
    add("--only", choices=("compile", "measure"), help="fill the caches, or take them as filled")
    add("--commit", help="the commit to record; default: the checkout's")
    return parser


if __name__ == "__main__":
    sys.exit(main())
