"""Bar charts of rates, as one SVG file."""

from html import escape

WIDTH, LABELS, ROW = 720, 270, 24


def draw(path, panels):
    """`panels` maps a title to rates by contender."""
    parts, top = [], 8
    for title, rates in panels.items():
        top += ROW
        parts.append(f'<text x="12" y="{top}" font-weight="bold">{escape(title)}</text>')
        for name, rate in sorted(rates.items(), key=lambda item: -item[1]):
            top += ROW
            length = round((WIDTH - LABELS - 60) * rate / max(rates.values()))
            colour = "#1f6feb" if name.startswith("lazybridge_worker") else "#afb8c1"
            parts.append(f'<text x="{LABELS - 8}" y="{top}" text-anchor="end">{escape(name)}</text>')
            parts.append(f'<rect x="{LABELS}" y="{top - 14}" width="{length}" height="18" fill="{colour}"/>')
            parts.append(f'<text x="{LABELS + length + 6}" y="{top}">{rate:,.0f}</text>')
        top += ROW // 2
    frame = (
        f'xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{top + 8}" font-family="sans-serif" font-size="13"'
    )
    path.write_text(
        "\n".join([f"<svg {frame}>", '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])
    )
