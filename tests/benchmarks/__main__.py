"""Measure SmartPool beside its peers on throwaway servers, and print Markdown tables."""

import argparse
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.benchmarks import race, report
from tests.benchmarks.lab import Lab
from tests.benchmarks.suites import SUITES, wide


def main():
    parser = _parser()
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(
            f"no such suite: {', '.join(sorted(unknown))}. Choose from {', '.join(SUITES)}"
        )
    if args.python and not shutil.which(args.python):
        parser.error(f"--python: {args.python} is not a program")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json: {args.json.parent} is not a directory")
    if args.redraw:
        try:
            results = json.loads(args.redraw.read_text())
        except (OSError, ValueError) as error:
            parser.error(f"--redraw: {error}")
        _print(
            results, [row for row in results["rows"] if _wanted(args, row["suite"], row["title"])]
        )
    else:
        with Lab() as lab:
            suites = [suite for suite in SUITES if suite in (args.suites or SUITES)]
            plan = [(s, r) for s in suites for r in SUITES[s](lab) if _wanted(args, s, r.title)]
            if not plan:
                parser.error(f"--only: no row's title contains {args.only!r}")
            results = {"machine": lab.describe(), "quick": args.quick, "rows": []}
            _print(results, _recorded(_measure(plan, args), results, args.json))
    if args.charts:
        from tests.benchmarks import charts  # Only this needs matplotlib.

        charts.draw(results, args.charts)
    return any("failure" in row for row in results["rows"])


def _parser():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", type=str.lower, metavar="SUITE", help=f"{', '.join(SUITES)} (all)")
    add("--only", default="", metavar="TEXT", help="only rows whose title contains this")
    add("--quick", action="store_true", help="short turns, to try the benchmarks out")
    add("--json", type=Path, metavar="FILE", help="record every round's figures here")
    add("--charts", type=Path, metavar="DIR", help="draw headline.png and scaling.png here")
    add("--redraw", type=Path, metavar="FILE", help="measure nothing: use a file from --json")
    add("--python", metavar="PROGRAM", help="repeat wide's layer rows with another SQLAlchemy")
    return parser


def _wanted(args, suite, title):
    return suite in (args.suites or SUITES) and args.only.strip().lower() in title.lower()


def _print(results, rows):
    for line in report.lines(results, rows):
        print(line, flush=True)


def _recorded(rows, results, path):
    """Save after every row, so that an interrupted run keeps what it has measured."""
    for row in rows:
        results["rows"].append(row)
        if path:
            path.write_text(json.dumps(results) + "\n")
        yield row


def _measure(plan, args):
    for suite, row in plan:
        started = time.monotonic()
        record = race.run(row, quick=args.quick)
        yield record | {"suite": suite, "took": time.monotonic() - started}
    if args.python and any(row.title.startswith(wide.LAYER) for _, row in plan):
        yield from _on_other_python(args)


def _on_other_python(args):
    with TemporaryDirectory() as directory:
        path = Path(directory, "results.json")
        command = [args.python, "-m", __package__, "wide", "--only", wide.LAYER, "--json", path]
        subprocess.run(command + ["--quick"] * args.quick, stdout=subprocess.DEVNULL, check=True)
        results = json.loads(path.read_text())
    versions = results["machine"]["versions"]
    other = f"SQLAlchemy {versions['SQLAlchemy']}, Python {versions['Python']}: "
    return [row | {"title": row["title"].replace(wide.LAYER, other)} for row in results["rows"]]


if __name__ == "__main__":
    sys.exit(main())
