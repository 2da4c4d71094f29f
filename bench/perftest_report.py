"""Turns perftest results into a table and a plot."""

from __future__ import annotations

import math
import statistics

from ratios import Ratio
from results import Results

VERSION = 1
UNITS = {"bandwidth": (2.0**-20, "MiB/s"), "rate": (1.0, "/s"), "latency": (1e6, "µs")}
COLOURS = {"write": "#1f77b4", "read": "#d62728", "send": "#2ca02c"}


def size_text(size: int) -> str:
    unit = min(2, (size.bit_length() - 1) // 10)
    return f"{size / 1024**unit:g} {('B', 'KiB', 'MiB')[unit]}"


def table(results: Results) -> str:
    lines = [f"{results['machine']}; {results['clock']}; {results['rounds']} rounds.", "",
             "| Case | Native | Confined / native | Native / native |", "|---|---|---|---|"]
    for case in results["cases"]:
        scale, unit = UNITS[case["metric"]]
        lines.append(f"| {case['name']} | {statistics.median(case['native']) * scale:,.1f} {unit} "
                     f"| {Ratio(*case['ratio'])} | {Ratio(*case['noise'])} |")
    return "\n".join(lines) + "\n"


def plot(results: Results) -> str:
    """Bandwidth against message size, both on logarithmic scales."""
    lines: dict[tuple[str, str], list[tuple[int, float]]] = {}
    for case in results["cases"]:
        if case["metric"] != "latency" and case["qps"] == 1 and not case["rdma_cm"]:
            for side in ("native", "confined"):
                per_message = case["size"] if case["metric"] == "rate" else 1
                lines.setdefault((case["verb"], side), []).append(
                    (case["size"], statistics.median(case[side]) * per_message / 2**20))
    values = [value for line in lines.values() for _, value in line] or [1.0]
    low, high = math.floor(math.log10(min(values))), math.floor(math.log10(max(values))) + 1

    def x(size: int) -> float:
        return round(70 + 480 * (math.log2(size) - 1) / 22, 1)

    def y(value: float) -> float:
        return round(320 - 290 * (math.log10(value) - low) / (high - low), 1)

    parts = ['<svg xmlns="http://www.w3.org/2000/svg" width="700" height="360" font-size="12" '
             'font-family="sans-serif"><rect width="700" height="360" fill="white"/>',
             '<text x="70" y="18">Bandwidth in MiB/s against message size</text>']
    for power in range(low, high + 1):
        parts.append(f'<path d="M70 {y(10.0**power)}h480" stroke="#ddd"/><text x="64" '
                     f'y="{y(10.0**power) + 4}" text-anchor="end">{10.0**power:g}</text>')
    for size in (2, 64, 4096, 65536, 2**20, 2**23):
        parts.append(f'<text x="{x(size)}" y="340" text-anchor="middle">{size_text(size)}</text>')
    for row, ((verb, side), line) in enumerate(lines.items()):
        pen = f'fill="none" stroke="{COLOURS[verb]}"' + ' stroke-dasharray="5"' * (side != "native")
        points = " ".join(f"{x(size)},{y(value)}" for size, value in sorted(line))
        parts.append(f'<polyline points="{points}" {pen}/><path d="M565 {40 + 20 * row}h25" {pen}/>'
                     f'<text x="596" y="{44 + 20 * row}">{verb}, {side}</text>')
    return "\n".join(parts) + "\n</svg>\n"
