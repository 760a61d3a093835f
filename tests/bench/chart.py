"""A grouped bar chart as SVG."""

from html import escape

WIDTH, LEFT, ROW = 760, 130, 15


def bars(title, groups):
    """`groups` maps each heading to {name: figure}. Each has its own scale, and its last name stands out."""
    parts, y = [f'<text x="12" y="24" font-size="16" font-weight="bold">{escape(title)}</text>'], 34
    for heading, figures in groups.items():
        scale = (WIDTH - LEFT - 60) / max(figures.values())
        y += 22
        parts.append(f'<text x="12" y="{y}" font-weight="bold">{escape(heading)}</text>')
        for index, (name, figure) in enumerate(figures.items(), 1):
            y += ROW
            colour, length = "#1a7f64" if index == len(figures) else "#b4bac2", figure * scale
            parts += [
                f'<text x="{LEFT - 8}" y="{y}" text-anchor="end">{escape(name)}</text>',
                f'<rect x="{LEFT}" y="{y - 10}" width="{length:.1f}" height="12" fill="{colour}"/>',
                f'<text x="{LEFT + length + 6:.1f}" y="{y}">{figure:.{2 if figure < 1 else 1}f}</text>',
            ]
    frame = f'xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + 16}" font-family="sans-serif"'
    return "\n".join(
        [f'<svg {frame} font-size="12">', '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"]
    )
