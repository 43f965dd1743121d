"""The command line: `numbasoftmax bench`, `figures` and `notebooks`."""

import argparse
import io
import re
import shutil
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from numbasoftmax import __version__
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
        print(
            f"numbasoftmax: {error if isinstance(error, NoDevice) else one_line(str(error))}",
            file=sys.stderr,
        )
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
    out = (
        QUICK_FOLDER if quick and options.out is FOLDER else options.out
    )  # `is`: no --out was given
    device = open_device(options.device)
    if not (work := suites.select(chosen, device.kind, options.match, device)):
        raise ValueError(f"no case's name matches {options.match!r}")
    store = results.Store(out / "data", device.name)
    store.add([])  # an unwritable folder should fail now, not after the compiling
    print(f"numbasoftmax {__version__} on {device.name}", flush=True)
    if not options.device and device.kind == "cpu" and shutil.which("nvidia-smi"):
        print("The GPU cannot be used: --device gpu says why.", flush=True)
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
    out = options.out
    with locked(out):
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
    sub = commands.add_parser("notebooks", help=notebooks.__doc__, description=notebooks.__doc__)
    sub.set_defaults(command=notebooks)
    sub.add_argument("folder", type=Path, metavar="FOLDER")
    for command in figures, bench:
        sub = commands.add_parser(
            command.__name__, help=command.__doc__, description=command.__doc__
        )
        sub.set_defaults(command=command)
        add = sub.add_argument
        add(
            "--out",
            type=Path,
            default=FOLDER,
            metavar="FOLDER",
            help="default: figures; figures/quick for the quick suite",
        )
    formats = "a .npy, .npz, .pt or .safetensors file to time, in place of the suites"
    add("logits", nargs="?", type=Path, metavar="LOGITS", help=formats)
    add("--key", metavar="NAME", help="which array of LOGITS, if it has several")
    add("--device", choices=("cpu", "gpu"), help="default: the GPU if there is one")
    names = [*suites.SUITES, *suites.GROUPS]
    add("--suite", action="append", choices=names, help="default: quick; with --match, standard")
    add(
        "--match", type=_pattern, default="", metavar="REGEX", help="only cases with it in the name"
    )
    add("--no-peers", action="store_true", help="only the library, beside the copy limit")
    add("--commit", help="the commit to record; default: the checkout's")
    return parser


if __name__ == "__main__":
    sys.exit(main())
