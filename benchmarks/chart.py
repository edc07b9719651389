"""Draws speed ratios as an SVG bar chart."""

from html import escape

COLOURS = ("#1f5fa8", "#7fb2e5", "#b5541a", "#f0b27f", "#2e7d4f", "#8fd0a8")
WIDTH, LEFT, RIGHT, TOP, BAR, GAP = 720, 100, 50, 74, 14, 12


def draw(ratios, title):
    """`ratios` maps each series to a dictionary of its speed ratio for each workload."""
    workloads = list(dict.fromkeys(name for series in ratios.values() for name in series))
    highest = max(1, *(ratio for series in ratios.values() for ratio in series.values()))
    unit = (WIDTH - LEFT - RIGHT) / highest
    colours = {name: COLOURS[index % len(COLOURS)] for index, name in enumerate(ratios)}
    marks = [_text(12, 22, title, 'font-size="15" font-weight="bold"')]
    for index, name in enumerate(ratios):
        x, y = 12 + index % 3 * 235, 34 + index // 3 * 17
        marks += [_box(x, y, 12, colours[name]), _text(x + 18, y + 11, name)]
    y = TOP
    for workload in workloads:
        bars = [(name, series[workload]) for name, series in ratios.items() if workload in series]
        marks.append(_text(LEFT - 8, y + len(bars) * BAR / 2 + 3, workload, 'text-anchor="end"'))
        for name, ratio in bars:
            marks.append(_box(LEFT, y, ratio * unit, colours[name]))
            marks.append(_text(LEFT + ratio * unit + 4, y + 10, f"{ratio:.1f}x"))
            y += BAR
        y += GAP
    marks.append(f'<path d="M{LEFT + unit:.0f} {TOP - 4}V{y}" stroke="#222" stroke-dasharray="4"/>')
    marks.append(_text(LEFT + unit, y + 14, "equal speed", 'text-anchor="middle"'))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + 24}" '
        'font-family="sans-serif" font-size="12">\n<rect width="100%" height="100%" fill="#fff"/>\n'
        + "\n".join(marks)
        + "\n</svg>\n"
    )


def _box(x, y, width, colour):
    return f'<rect x="{x}" y="{y}" width="{width:.0f}" height="{BAR - 2}" fill="{colour}"/>'


def _text(x, y, text, attributes=""):
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(text)}</text>'
