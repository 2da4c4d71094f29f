"""Paired rounds against native: running them, saving them, and judging them by a baseline."""

from __future__ import annotations

import json
import math
import sys
from pathlib import Path
from typing import Any, Callable, Dict

from ratios import Ratio, ratio

Results = Dict[str, Any]
SIDES = ("native", "confined", "control")  # the last is native again, to show the noise
# Counted runs can agree so well that their own noise would flag a rebuild.
LEAST_NOISE = 0.03


class BenchError(Exception):
    pass


def paired_rounds(title: str, rounds: int, measure: Callable[[str], float]) -> dict[str, Any]:
    """Measures each side once a round, in rotating order."""
    print(f"{title} ", end="", file=sys.stderr, flush=True)
    values: dict[str, list[float]] = {side: [] for side in SIDES}
    for turn in range(rounds):
        for side in SIDES[turn % 3:] + SIDES[:turn % 3]:
            values[side].append(measure(side))
        print(".", end="", file=sys.stderr, flush=True)
    confined = ratio(values["confined"], values["native"])
    print(f" {confined}", file=sys.stderr)
    return {**values, "ratio": confined, "noise": ratio(values["control"], values["native"])}


def publish(results: Results, table: str, plot: str, stem: Path, baseline: Results | None) -> bool:
    """Prints and saves them. Returns whether they are slower than the baseline."""
    print(f"\n{table}")
    stem.parent.mkdir(parents=True, exist_ok=True)
    if baseline:  # a gate that overwrote its own baseline would pass the second time
        stem = stem.with_name(f"{stem.name}-gated")
    for suffix, text in ((".json", json.dumps(results, indent=1)), (".md", table), (".svg", plot)):
        stem.with_suffix(suffix).write_text(text, encoding="utf-8")
    print(f"Wrote {stem}.json, .md and .svg")
    slower = regressions(results, baseline) if baseline else []
    for line in slower:
        print(f"Slower than the baseline: {line}")
    return bool(slower)


def load_baseline(path: Path, version: int, table: Callable[[Results], str]) -> Results:
    try:
        baseline: Results = json.loads(path.read_text(encoding="utf-8-sig"))
        if baseline["version"] != version:
            raise BenchError(f"{path} is of version {baseline['version']}; use a newer rdmashim")
        table(baseline)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise BenchError(f"cannot read the baseline {path} ({error!r}); name a .json file that "
                         "`./dev bench` wrote") from error
    return baseline


def cost(case: dict[str, Any], key: str) -> Ratio:
    """A ratio, turned so that more is slower."""
    one = Ratio(*case[key])
    is_time = case["metric"] in ("latency", "seconds")
    return one if is_time else Ratio(1 / one.value, 1 / one.high, 1 / one.low)


def regressions(results: Results, baseline: Results) -> list[str]:
    """Ratios are compared, not speeds, so a baseline outlives a change of clock rate."""
    if baseline["clock"] != results["clock"]:
        raise BenchError(f"the baseline is by {baseline['clock']} and this run by "
                         f"{results['clock']}; measure both the same way")
    # Older files do not say.
    if bool(baseline.get("peer", results.get("peer"))) != bool(results.get("peer")):
        raise BenchError("only one of the baseline and this run has a --peer; measure both the "
                         "same way")
    if results.get("against") != baseline.get("against"):
        raise BenchError("the baseline and this run differ in --against; measure both the same way")
    before = {case["name"]: case for case in baseline["cases"]}
    pairs = [(case, before[case["name"]]) for case in results["cases"] if case["name"] in before]
    if not pairs:
        raise BenchError("the baseline has none of these cases; run it with the same --cases")
    found = []
    for now, then in pairs:
        noise = max(LEAST_NOISE, *(abs(math.log(one["noise"][0])) for one in (now, then)))
        if cost(now, "ratio").low > cost(then, "ratio").high * math.exp(noise):
            found.append(f"{now['name']}: {Ratio(*now['ratio'])}, from {Ratio(*then['ratio'])}")
    return found
