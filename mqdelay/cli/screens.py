"""What the operator's commands draw. Rich is slow to import, so they import this only when they run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from mqdelay._model.durations import format_ms
from mqdelay.admin import Finding, GroupStats, KeptStats, Stats
from mqdelay.cli.common import printable

_BAR_WIDTH = 40
_LEVEL_STYLES = {"ok": "green", "unknown": "dim", "warning": "yellow", "fault": "bold red"}


def console() -> Console:
    return Console(markup=False, emoji=False, highlight=False)


def stats_screen(stats: Stats) -> RenderableType:
    parts: list[RenderableType] = [_heading("Waiting", stats.waiting)]
    if stats.waiting and stats.waiting_by_time_left:
        *bounds, _ = stats.waiting_by_time_left
        labels = [*(f"within {format_ms(ms)}" for ms in bounds), "later"]
        parts.append(
            _bars("by time left", dict(zip(labels, stats.waiting_by_time_left.values(), strict=True)))
        )
    elif stats.waiting_by_rung:
        by_rung = {format_ms(ms): count for ms, count in stats.waiting_by_rung.items()}
        parts.append(_bars("by the queue they are in now; longer waits may follow", by_rung))
    if stats.waiting_by_topic:
        parts.append(_bars("by topic", stats.waiting_by_topic))

    if stats.stalled != 0:
        parts.append(_heading("Stalled", stats.stalled))
    if stats.stalled:
        parts.append(Text("  held up inside the broker; if this lasts, run `mqdelay doctor`", "dim"))

    parts.append(_heading("Parked", stats.parked))
    if parked := {
        **(stats.parked_by_topic or {}),
        **({"(unsorted)": stats.unsorted} if stats.unsorted else {}),
    }:
        parts.append(_bars("with no group to go to", parked))
    if stats.bridges:
        parts.append(_heading("Bridge backlog", stats.bridge_backlog))
        for queue in stats.bridges:
            idle = ", and no bridge is reading" if queue.readers == 0 else ""
            parts.append(
                Text.assemble(f"  {queue.side} ", _text(queue.exchange), ": ", _count(queue.backlog), idle)
            )
    if stats.kept != 0:
        parts.append(_heading("Kept", stats.kept))
    if stats.kept_by_kind:
        parts.append(_kept_table(stats.kept_by_kind))
    if stats.unreadable != 0:
        parts.append(_heading("Unreadable", stats.unreadable))

    if stats.groups:
        parts += ["", groups_table(stats.groups)]
    else:
        parts.append(Text.assemble(("Groups", "bold"), ": ", "unknown" if stats.groups is None else "none"))
    if stats.pauses:
        parts += ["", *(_text(str(pause), "yellow") for pause in stats.pauses)]
    elif stats.pauses is None and stats.groups != []:
        parts += ["", _heading("Pauses", None)]
    if stats.note:
        parts += ["", _text(f"{stats.note}.", "dim")]
    return Group(*parts)


def groups_table(groups: Sequence[GroupStats]) -> Table:
    names = [Column(title, overflow="fold") for title in ("Group", "Topic")]
    counts = [Column(title, justify="right", no_wrap=True) for title in ("Ready", "Dead", "Consumers")]
    table = Table(*names, *counts, box=None, pad_edge=False)
    for group in groups:
        dead = _count(group.dead, "red" if group.dead else "")
        state = "paused" if group.paused else "limited" if group.limited else None
        consumers = Text(state, "yellow") if state else _count(group.consumers)
        table.add_row(_text(group.group), _text(group.topic), _count(group.ready), dead, consumers)
    return table


def print_groups_to_change(groups: Sequence[GroupStats]) -> None:
    screen = console()
    screen.print(groups_table(groups))
    if any(group.consumers is None for group in groups):
        warning = "This backend cannot tell if the group's workers run. If they do, they subscribe again"
        screen.print(warning, soft_wrap=True)


def findings_screen(findings: Sequence[Finding]) -> RenderableType:
    table = Table.grid(Column(no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for finding in findings:
        table.add_row(Text(finding.level, _LEVEL_STYLES[finding.level]), _lines(finding.text))
        if finding.fix:
            table.add_row("", _lines(f"Fix: {finding.fix}", "cyan"))
    return table


@contextmanager
def progress_bar(title: str, total: int | None) -> Iterator[Callable[[], None]]:
    """Drawn only on a terminal, and gone once the work is done."""
    screen = Console(stderr=True)
    columns = (TextColumn(title), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=screen, transient=True, disable=not screen.is_terminal) as progress:
        task = progress.add_task(title, total=total)
        yield lambda: progress.advance(task)


def _kept_table(kinds: Sequence[KeptStats]) -> RenderableType:
    table = Table.grid(
        Column(overflow="fold"), Column(overflow="fold"), Column(justify="right"), padding=(0, 2)
    )
    for kind in kinds:
        keys = "(set aside)" if kind.set_aside else kind.keys or "(other keys)"
        table.add_row(_text(kind.exchange or "(default exchange)"), _text(keys), _count(kind.count))
    title = Text("  due, and not taken by your exchange", "dim")
    return Group(title, Padding(table, (0, 0, 0, 4), expand=False))


def _bars(title: str, counts: Mapping[str, int]) -> RenderableType:
    table = Table.grid(Column(overflow="fold"), Column(justify="right"), Column(no_wrap=True), padding=(0, 2))
    most, block = max(1, *counts.values()), "#" if console().options.ascii_only else "█"
    for label, count in counts.items():
        table.add_row(_text(label), _count(count), Text(block * -(-count * _BAR_WIDTH // most), "cyan"))
    return Group(Text(f"  {title}", "dim"), Padding(table, (0, 0, 0, 4), expand=False))


def _heading(title: str, count: int | None) -> Text:
    return Text.assemble((title, "bold"), ": ", _count(count))


def _count(count: int | None, style: str = "") -> Text:
    return Text("unknown", "dim") if count is None else Text(f"{count:,}", style)


def _lines(text: str, style: str = "") -> Text:
    return Text("\n".join(map(printable, text.split("\n"))), style)


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)
