"""The burst, as an SVG: a row for each contender, grouped by server, with a bar for each figure."""

from html import escape
from itertools import groupby

from benchmarks.results import Results, number
from benchmarks.roster import CONTENDERS, SERVER_LABELS

_WIDTH, _ROW, _BAR = 860, 22, 230
# Figure, heading, unit and left edge.
_PANELS = [
    ("drain_s", "Time to drain 10,000 (less is better)", " s", 210),
    ("publish_per_s", "Confirmed publishes (more is better)", "/s", 530),
]
_OURS, _THEIRS, _INK = "#0969da", "#afb8c1", "#1f2328"


def draw(results: Results) -> str:
    measured = [each for each in CONTENDERS.values() if results.values("burst", each.name, "drain_s")]
    shapes = [_text(left, 28, heading, bold=True) for _, heading, _, left in _PANELS]
    y = 36
    for server, members in groupby(measured, lambda contender: contender.server):
        group = list(members)
        if all(contender.ours for contender in group):
            continue
        y += _ROW + 4
        shapes.append(_text(16, y, SERVER_LABELS[server], bold=True))
        for contender in group:
            y += _ROW
            shapes.append(_text(28, y, contender.label))
            for figure, _, unit, left in _PANELS:
                value = results.median("burst", contender.name, figure)
                length = _BAR * value / max(results.median("burst", each.name, figure) for each in group)
                colour = _OURS if contender.ours else _THEIRS
                shapes.append(
                    f'<rect x="{left}" y="{y - 12}" width="{length:.1f}" height="15" fill="{colour}"/>'
                )
                shapes.append(_text(round(left + length + 6), y, number(value) + unit))
    shapes.append(_text(16, y + 32, "Medians. Each server has its own scale."))
    size = f'width="{_WIDTH}" height="{y + 48}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {_WIDTH} {y + 48}" '
            'font-family="Helvetica, Arial, DejaVu Sans, sans-serif" font-size="13">',
            f'<rect {size} rx="6" fill="#fff"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def _text(x: int, y: int, words: str, bold: bool = False) -> str:
    weight = ' font-weight="bold"' if bold else ""
    return f'<text x="{x}" y="{y}" fill="{_INK}"{weight}>{escape(words)}</text>'
