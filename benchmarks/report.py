"""Figures as Markdown tables, for the terminal and for the manual."""

import re
import statistics

from benchmarks.plan import Row, Table
from benchmarks.rig.processes import ROOT
from benchmarks.roster import SERVER_LABELS

PAGE = ROOT / "docs/reference/performance.md"


def names(row: Row) -> list[str]:
    return [SERVER_LABELS[row.contender.server], row.case or row.contender.label]


def number(value: float) -> str:
    """Three significant digits or so, and never an exponent."""
    if isinstance(value, int) or abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{value:.1f}" if abs(value) >= 10 else f"{value:.2f}"


def with_range(values: list[float]) -> str:
    if not values:
        return ""
    low, middle, high = map(number, (min(values), statistics.median(values), max(values)))
    return low if low == high else f"{middle} ({low}-{high})"


def markdown(table: Table, results: dict[Row, list[dict | None]]) -> str:
    """A run that failed is None, and leaves its row with no figures."""
    lines = [["Server", "Case", *table.columns.values()]]
    for row, runs in results.items():
        cells = (
            "failed" if None in runs else with_range([run[figure] for run in runs if figure in run])
            for figure in table.columns
        )
        lines.append([*names(row), *cells])
    heading, *body = (f"| {' | '.join(line)} |" for line in lines)
    return "\n".join([heading, "|---" * len(lines[0]) + "|", *body])


def write(name: str, text: str) -> None:
    """Replace the page's region of that name."""
    region = re.compile(rf"(<!-- bench:{name} -->\n).*?(<!-- /bench -->)", re.DOTALL)
    PAGE.write_text(region.sub(lambda found: f"{found[1]}\n{text}\n\n{found[2]}", PAGE.read_text()))
