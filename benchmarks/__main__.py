"""Measures the tables of plan.py, and prints them."""

import argparse
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

from benchmarks import report
from benchmarks.plan import MANUAL, TABLES, Row
from benchmarks.rig import machine
from benchmarks.rig.processes import install
from benchmarks.rig.runner import Runner
from benchmarks.rig.servers import PLUGIN_FILE, Servers
from benchmarks.roster import PLUGIN
from harness import NoEngine

NO_PLUGIN = "set MQDELAY_TEST_PLUGIN_FILE to the plugin's release (.ez) for RabbitMQ 4.0"


def parse_arguments() -> argparse.Namespace:
    epilog = f"The tables: {', '.join(TABLES)}."
    parser = argparse.ArgumentParser("make bench ARGS=", description=__doc__, epilog=epilog)
    add = parser.add_argument
    add("tables", nargs="*", help="by default all, or with --write, those of the manual")
    add("--write", action="store_true", help="put the tables in docs/reference/performance.md")
    add("--only", default="", metavar="TEXT", help="the rows with this in their server or case")
    add("--runs", type=int, help="how many runs of each row")
    add("--scale", type=float, default=1, help="multiplies every size, up to 1")
    add("--profile", type=lambda text: Path(text).resolve(), metavar="FOLDER", help="for cProfile's files")
    options = parser.parse_args()
    known = MANUAL if options.write else TABLES
    options.tables = options.tables or list(known)
    if unknown := {*options.tables} - {*known}:
        parser.error(f"{', '.join(sorted(unknown))}: choose from {', '.join(known)}")
    if not 0 < options.scale <= 1 or (options.runs is not None and options.runs < 1):
        parser.error("--scale takes a number over 0, up to 1, and --runs at least 1")
    if options.write and (options.only or options.profile or options.scale < 1):
        parser.error("--write takes whole tables, so no --only, --scale or --profile")
    return options


def choose_rows(name: str, options: argparse.Namespace) -> list[Row]:
    rows = [row for row in TABLES[name].rows if options.only.lower() in " ".join(report.names(row)).lower()]
    if not PLUGIN_FILE and any(row.contender == PLUGIN for row in rows):
        if options.write:
            sys.exit(f"To write {name}, {NO_PLUGIN}")
        print(f"The plugin is left out of {name}: {NO_PLUGIN}")
    return [row for row in rows if PLUGIN_FILE or row.contender != PLUGIN]


def measure(runner: Runner, row: Row) -> dict | None:
    """A failure is printed, and does not stop the other rows."""
    began = time.monotonic()
    try:
        figures = runner.measure(row.workload, row.contender)
        summary = " ".join(f"{name}={report.number(value)}" for name, value in figures.items())
    except NoEngine as error:
        sys.exit(str(error))
    except Exception:
        figures, summary = None, f"FAILED\n{traceback.format_exc()}"
    print(f"[{time.monotonic() - began:3.0f} s] {', '.join(report.names(row))}: {summary}", flush=True)
    return figures


def main() -> int:
    options = parse_arguments()
    chosen = {name: rows for name in options.tables if (rows := choose_rows(name, options))}
    if not chosen:
        sys.exit("No row is left to measure")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # Unwinding removes the containers.
    if options.profile:
        options.profile.mkdir(parents=True, exist_ok=True)
    where, failed = f"Measured on {time.strftime('%Y-%m-%d')}, on {machine.describe()}.", False
    print(where, flush=True)
    with tempfile.TemporaryDirectory(prefix="mqdelay-bench-") as folder, Servers() as servers:
        install(Path(folder))
        runner = Runner(Path(folder), servers, options.scale, options.profile)
        for name, rows in chosen.items():
            runs, results = options.runs or TABLES[name].runs, {row: [] for row in rows}
            for row in rows * runs:
                results[row].append(figures := measure(runner, row))
                failed |= figures is None
            count = f"The median and range of {runs} interleaved runs." if runs > 1 else "One run of each."
            text = f"{report.markdown(TABLES[name], results)}\n\n{count}"
            print(f"\n{name}\n\n{text}\n", flush=True)
            if options.write:
                report.write(name, text)
                report.write("machine", where)
    return failed


sys.exit(main())
