"""Turns the results of setup.py into a table and a plot."""

from __future__ import annotations

import math
import statistics
from typing import Any

from ratios import Ratio
from results import Results

VERSION = 1
RANKS = (1, 2, 4, 8, 16, 32)
COLOURS = ("#1f77b4", "#d62728")
MODELLED = "The sleeps are modelled, and not taken from a NIC."


def misses(case: dict[str, Any]) -> bool:
    return bool(case["target"] and Ratio(*case["ratio"]).value > case["target"])


def base_of(results: Results) -> str:
    return "another build" if results.get("against") else "native"


def table(results: Results) -> str:
    base = base_of(results)
    lines = [f"{results['machine']}; {results['clock']}; {results['rounds']} rounds. {MODELLED}",
             "", f"| Case | {base.capitalize()} | Confined / {base} | Noise | Target |",
             "|---|---|---|---|---|"]
    for case in results["cases"]:
        target = f"{'MISSES' if misses(case) else 'within'} {case['target']}"
        lines.append(f"| {case['name']} | {statistics.median(case['native']) * 1e3:,.1f} ms "
                     f"| {Ratio(*case['ratio'])} | {Ratio(*case['noise'])} "
                     f"| {target if case['target'] else ''} |")
    return "\n".join([*lines, *table_of_trips(results)]) + "\n"


def table_of_trips(results: Results) -> list[str]:
    """For one connection, which has two ends, or in an all-to-all for one QP."""
    lines = []
    for case in results["cases"]:
        rows = sorted(case.get("trips", {}).items(), key=lambda row: -float(row[1]["trips"]))
        if not rows:
            continue
        each = ", ".join(
            f"{command} {row['trips']:.3g}" +
            (f" of {row['commands']:g}" if row["commands"] > row["trips"] else "")
            for command, row in rows if max(row["commands"], row["trips"]) >= 0.5)
        lines.append(f"| {case['name']} | {sum(row['at_start'] for _, row in rows):.0f} "
                     f"| {sum(row['trips'] for _, row in rows):.1f} | {each} |")
    head = ["", "| Case | Trips at the start | For each connection | By command, of how many |",
            "|---|---|---|---|"]
    return head + lines if lines else []


def plot(results: Results) -> str:
    """The ratio and its interval against the number of ranks, with a line for each sleep."""
    lines: dict[int, list[tuple[int, Ratio]]] = {}
    for case in results["cases"]:
        if case["work"] == "modify" and case["ranks"] in RANKS:
            lines.setdefault(case["delay_us"], []).append((case["ranks"], Ratio(*case["ratio"])))
    top = math.ceil(max((one.high for line in lines.values() for _, one in line), default=1))

    def x(ranks: int) -> float:
        return round(90 + 88 * math.log2(ranks), 1)

    def y(value: float) -> float:
        return round(320 - 280 * value / top, 1)

    parts = ['<svg xmlns="http://www.w3.org/2000/svg" width="700" height="360" font-size="12" '
             'font-family="sans-serif"><rect width="700" height="360" fill="white"/>',
             f'<text x="70" y="18">Time for modify_qp, confined over {base_of(results)}, against '
             f'ranks. {MODELLED}</text>']
    for level in (top * step / 4 for step in range(5)):
        parts.append(f'<path d="M70 {y(level)}h480" stroke="#ddd"/>'
                     f'<text x="64" y="{y(level) + 4}" text-anchor="end">{level:g}</text>')
    for ranks in RANKS:
        parts.append(f'<text x="{x(ranks)}" y="340" text-anchor="middle">{ranks}</text>')
    for row, (delay, line) in enumerate(lines.items()):
        pen = f'fill="none" stroke="{COLOURS[row]}"'
        points = " ".join(f"{x(ranks)},{y(one.value)}" for ranks, one in line)
        bars = "".join(f"M{x(ranks) - 3} {y(one.low)}h6h-3V{y(one.high)}h-3h6"
                       for ranks, one in line)
        parts.append(f'<polyline points="{points}" {pen}/><path d="{bars}M565 {40 + 20 * row}h25" '
                     f'{pen}/><text x="596" y="{44 + 20 * row}">{delay} µs sleeps</text>')
    return "\n".join(parts) + "\n</svg>\n"
