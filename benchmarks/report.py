"""The figures as tables: for the terminal, and for the marked regions of docs/reference/performance*.md."""

import re
import statistics
import sys
from pathlib import Path

from benchmarks import chart, targets
from benchmarks.interface_workloads import INTERFACE_TABLES
from benchmarks.key_history import SIZES as KEY_HISTORIES
from benchmarks.operation_workloads import OPERATION_TABLES
from benchmarks.results import Results, number
from benchmarks.roster import CONTENDERS, SERVER_LABELS
from benchmarks.spread_workload import SPREAD_COLUMNS
from benchmarks.worker_workloads import CASES, WORKER_COLUMNS

_CPU = {"publisher_us": "Publisher, µs", "worker_us": "Worker, µs", "server_us": "Server, µs"}
_PUBLISHING = {"publish_per_s": "Publishes/s", "publisher_us": "Publisher, µs"}
_BURST = {"publish_per_s": "Publishes/s", "drain_s": "Drain, s", **_CPU}
_STEADY = {"p50_ms": "p50, ms", "p99_ms": "p99, ms", **_CPU}
_BACKLOG = {
    "tenth_p50_ms": "p50 at 100,000, ms",
    "full_p50_ms": "p50 at 1,000,000",
    "tenth_p99_ms": "p99 at 100,000",
    "full_p99_ms": "p99 at 1,000,000",
    "idle_cpu_percent": "Idle CPU, %",
    "idle_mb": "Idle memory, MB",
    "grown_mb": "Growth, MB",
}
_CANCELS = {"handled": "Ran", "dropped": "Dropped", "cancel_per_s": "Cancels/s", "margin_ms": "Margin, ms"}

# Each region's workloads, with what to call them if it has several, and its columns.
_TABLES = {
    "burst": ({"burst": ""}, _BURST | {"early": "Early"}),
    "round-delay": ({"round-delay": ""}, _PUBLISHING | {"server_us": "Server, µs"}),
    "steady": ({"steady": ""}, _STEADY | {"early": "Early"}),
    "spread": ({"spread": "5,000", "spread-x10": "50,000"}, SPREAD_COLUMNS),
    "blocking": ({"blocking": ""}, _PUBLISHING),
    "backlog": ({"memory": "", "backlog": ""}, _BACKLOG),
    "killed-worker": (
        {"killed-worker": ""},
        {"handled": "Ran, of 2,000", "reclaimed": "Over 1 s late", "duplicates": "Ran twice"},
    ),
    "workers": ({name: case.title for name, case in CASES.items()}, WORKER_COLUMNS),
    **INTERFACE_TABLES,
    **OPERATION_TABLES,
    "cancels": ({"mass-cancel": "Nine in ten", "late-cancel": "Just in time"}, _CANCELS),
    "warm-get": (
        {"warm-get": ""},
        {
            "first_get_ms": "First get, ms",
            "get_ms": "Later get, ms",
            "publish_ms": "Publish, ms",
            "get_ratio": "Ratio",
        },
    ),
    "look-ups-at-scale": (
        {"look-ups-at-scale": ""},
        {
            "few_get_ms": "Get at 10,000, ms",
            "many_get_ms": "Get at 1,000,000",
            "get_ratio": "Ratio",
            "few_list_ms": "List at 10,000, ms",
            "many_list_ms": "List at 1,000,000",
            "list_ratio": "Ratio",
        },
    ),
    "web-pages": (
        {"web-pages": ""},
        {
            "few_overview_ms": "Overview at 10,000, ms",
            "many_overview_ms": "At 1,000,000",
            "overview_ratio": "Ratio",
            "waiting_ratio": "Waiting",
            "later_ratio": "Its second page",
            "find_ratio": "Find by key",
            "message_ratio": "One message",
            "dead_ratio": "Dead letters",
        },
    ),
    "key-history": (
        {name: title for name, (title, *_) in KEY_HISTORIES.items()},
        {
            "first_get_s": "First `get`, s",
            "first_message_s": "First keyed message, s",
            "beside_old_s": "The same, behind old ones, s",
            "full_read_s": "The one full read, s",
            "pause_ms": "Its longest pause, ms",
        },
    ),
}

# A variant, the workload that it is held against, and how many times larger it is.
_VARIANTS = {
    "burst-x10": ("Burst of 100,000", "burst", 10),
    "steady-x10": ("Steady at 2,000/s", "steady", 10),
    "rocketmq-burst-x10": ("Burst of 40,000", "rocketmq-burst", 10),
    "burst-two-workers": ("Burst, two workers", "burst", 1),
    "burst-keyed": ("Burst, with keys", "burst", 1),
}


def as_text(results: Results) -> str:
    tables = _tables(results)
    tables["targets"] = [row for row in tables["targets"] if row[-1] != targets.NOT_MEASURED]
    sections = [f"\n{name}\n{_aligned(rows)}" for name, rows in tables.items() if len(rows) > 1]
    failures = [f"FAILED: {_name(run)}" for run in results.current() if "failure" in run]
    return "\n".join([*sections, "", *failures])


def write(results: Results, docs: Path) -> None:
    runs = results.current()
    if not runs:
        sys.exit("There are no figures yet: run make bench")
    if failed := {_name(run) for run in runs if "failure" in run}:
        sys.exit(f"These failed, so run them again: {', '.join(sorted(failed))}")
    if busy := {_name(run) for run in runs if run["busy"]}:
        print(f"TAKEN ON A BUSY MACHINE: {', '.join(sorted(busy))}")
    tables = _tables(results)
    tables["targets"] = [row[: targets.HEADINGS.index("Reach")] for row in tables["targets"]]  # No goals.
    regions = {name: _markdown(rows) for name, rows in tables.items()}
    machines = " and on ".join(sorted({run["machine"] for run in runs}))
    regions["machine"] = f"Measured on {runs[-1]['batch'][:10]}, on {machines}."
    regions["chart"] = "![Each contender's burst drain and publish rate](performance.svg)"
    (docs / "performance.svg").write_text(chart.draw(results))
    marked = re.compile(r"(<!-- bench:(\S+) -->\n).*?(<!-- /bench -->)", re.DOTALL)
    for page in docs.glob("performance*.md"):
        page.write_text(marked.sub(lambda m: f"{m[1]}\n{regions[m[2]]}\n\n{m[3]}", page.read_text()))


def _tables(results: Results) -> dict[str, list[list[str]]]:
    tables = {name: _table(results, *layout) for name, layout in _TABLES.items()}
    return tables | {
        "variants": _variants(results),
        "targets": [targets.HEADINGS, *targets.standings(results)],
    }


def _table(results: Results, workloads: dict[str, str], columns: dict[str, str]) -> list[list[str]]:
    rows = [["Server", "Case" if any(workloads.values()) else "Contender", *columns.values()]]
    for workload, case in workloads.items():
        for name, contender in CONTENDERS.items():
            cells = [_with_spread(results.values(workload, name, figure)) for figure in columns]
            if any(cells):
                rows.append([SERVER_LABELS[contender.server], case or contender.label, *cells])
    return rows


def _variants(results: Results) -> list[list[str]]:
    columns = {"publish_per_s": "Publishes/s", "drain_s": "Drain, s", "p99_ms": "p99, ms", **_CPU}
    rows = [["Case", "Server", *columns.values()]]
    for workload, (title, plain, size) in _VARIANTS.items():
        for name, contender in CONTENDERS.items():
            cells = []
            for figure in columns:
                value, base = (results.median(each, name, figure) for each in (workload, plain))
                per = size if figure == "drain_s" else 1
                ratio = f" ({value / base / per:.2f}x)" if value and base else ""
                cells.append("" if value is None else number(value) + ratio)
            if any(cells):
                option = f", {contender.options}" if contender.options else ""
                rows.append([title, SERVER_LABELS[contender.server] + option, *cells])
    return rows


def _with_spread(values: list[float]) -> str:
    if not values:
        return ""
    low, middle, high = map(number, (min(values), statistics.median(values), max(values)))
    return low if low == high else f"{middle} ({low}-{high})"


def _name(run: dict) -> str:
    return f"{run['workload']} {run['contender']}"


def _aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _markdown(rows: list[list[str]]) -> str:
    if len(rows) == 1:
        return "Not measured."
    heading, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([heading, "|---" * len(rows[0]) + "|", *body])
