"""Draws docs/top-k.svg from the float32 top-k table of docs/benchmarks.md.

python -m benchmarks.chart
"""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
SERIES = {"kernelpkg": "#0b7a55", "FlashInfer": "#e0912f", "torch.topk": "#8a93a0"}
LEFT, TOP, BAR, GAP = 140, 56, 11, 9


def main() -> None:
    table = (DOCS / "benchmarks.md").read_text().partition("float32:")[2].partition("bfloat16:")[0]
    rows = re.findall(r"^\| (\d+) \| (\d+) \|" + r" ([\d.]+) / [\d.]+ \|" * 3, table, re.M)
    group = len(SERIES) * BAR + GAP
    parts = [
        '<rect width="100%" height="100%" fill="#fff"/>',
        '<text x="12" y="20" font-size="14" font-weight="bold">Sorted top-k of 152,064 float32 '
        "columns on an H200: µs per call in graph replay</text>",
    ]
    for position, (name, colour) in enumerate(SERIES.items()):
        x = LEFT + 110 * position
        parts.append(f'<rect x="{x}" y="33" width="10" height="10" fill="{colour}"/>')
        parts.append(f'<text x="{x + 15}" y="42">{name}</text>')
    for number, (count, k, *times) in enumerate(rows):
        y = TOP + number * group
        label = f"{count} row{'s' * (count != '1')}, k = {k}"
        parts.append(f'<text x="{LEFT - 8}" y="{y + 20}" text-anchor="end">{label}</text>')
        for time, colour in zip(map(float, times), SERIES.values(), strict=True):
            size = f'width="{time}" height="{BAR - 1}"'
            parts.append(f'<rect x="{LEFT}" y="{y}" {size} fill="{colour}"/>')
            parts.append(f'<text x="{LEFT + time + 4:.0f}" y="{y + 9}">{time:.0f}</text>')
            y += BAR
    frame = f'viewBox="0 0 790 {TOP + len(rows) * group}" font-family="sans-serif" font-size="11"'
    svg = [f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *parts, "</svg>\n"]
    (DOCS / "top-k.svg").write_text("\n".join(svg))


if __name__ == "__main__":
    main()
