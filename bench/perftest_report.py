"""Turns perftest results into a table, a plot, and a verdict against a baseline."""

from __future__ import annotations

import json
import math
import statistics
from pathlib import Path
from typing import Any, Dict

from ratios import Ratio

VERSION = 1
Results = Dict[str, Any]
UNITS = {"bandwidth": (2.0**-20, "MiB/s"), "rate": (1.0, "/s"), "latency": (1e6, "µs")}
COLOURS = {"write": "#1f77b4", "read": "#d62728", "send": "#2ca02c"}
# Counted runs can agree so well that their own noise would flag a rebuild.
LEAST_NOISE = 0.03


class BaselineError(Exception):
    pass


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


def load_baseline(path: Path) -> Results:
    try:
        baseline: Results = json.loads(path.read_text(encoding="utf-8-sig"))
        if baseline["version"] != VERSION:
            raise BaselineError(f"{path} is of version {baseline['version']}; use a newer rdmashim")
        table(baseline)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise BaselineError(f"cannot read the baseline {path} ({error!r}); name a .json file that "
                            "`./dev bench` wrote") from error
    return baseline


def cost(case: dict[str, Any], key: str) -> Ratio:
    """A ratio, turned so that more is slower."""
    one = Ratio(*case[key])
    return one if case["metric"] == "latency" else Ratio(1 / one.value, 1 / one.high, 1 / one.low)


def regressions(results: Results, baseline: Results) -> list[str]:
    """Ratios are compared, not speeds, so a baseline outlives a change of clock rate."""
    if baseline["clock"] != results["clock"]:
        raise BaselineError(f"the baseline is by {baseline['clock']} and this run by "
                            f"{results['clock']}; measure both the same way")
    before = {case["name"]: case for case in baseline["cases"]}
    pairs = [(case, before[case["name"]]) for case in results["cases"] if case["name"] in before]
    if not pairs:
        raise BaselineError("the baseline has none of these cases; run it with the same --cases")
    found = []
    for now, then in pairs:
        noise = max(LEAST_NOISE, *(abs(math.log(one["noise"][0])) for one in (now, then)))
        if cost(now, "ratio").low > cost(then, "ratio").high * math.exp(noise):
            found.append(f"{now['name']}: {Ratio(*now['ratio'])}, from {Ratio(*then['ratio'])}")
    return found
