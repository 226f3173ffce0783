"""Draws CPU per request as an SVG bar chart."""

from collections.abc import Sequence

from rig import Case

TITLES = {"pass": "Pass-through", "first": "First write", "replay": "Replay"}
WIDTH, LEFT, LONGEST, ROW = 640, 220, 340, 24


def draw(bars: Sequence[tuple[Case, float]]) -> str:
    scale = LONGEST / max(micros for _, micros in bars)
    shapes = ['<text x="16" y="26" font-weight="bold">CPU per request (less is better)</text>']
    top, load = 26, ""
    for case, micros in bars:
        top += ROW
        if case.load != load:
            top, load = top + ROW // 2, case.load
            shapes.append(f'<text x="16" y="{top}">{TITLES[load]}</text>')
        width, colour = micros * scale, "#0969da" if case.proxy == "idemproxy" else "#afb8c1"
        shapes += [
            f'<text x="{LEFT - 8}" y="{top}" text-anchor="end">{case.name}</text>',
            f'<rect x="{LEFT}" y="{top - 14}" width="{width:.0f}" height="18" fill="{colour}"/>',
            f'<text x="{LEFT + width + 6:.0f}" y="{top}">{micros:.1f} µs</text>',
        ]
    size = f'width="{WIDTH}" height="{top + ROW}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="14">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])
