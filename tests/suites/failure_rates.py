"""Compares another project's test suite, run natively and confined. No failure is retried away.

A test that fails confined passes only if it is shown to fail natively too, and about as often.
"""

import math
from collections.abc import Callable, Iterable

REPEATS = 30
# How unlikely the confined failures must be, had both sides the same rate, to blame rdmashim.
SIGNIFICANCE = 0.001

# Runs a test so many times, natively or confined, and returns how many of those failed.
Repeat = Callable[[str, bool, int], int]


def chance_of_so_many(native: int, confined: int, runs: int) -> float:
    """Fisher's exact test, one-sided, for the failures in so many runs on each side."""
    total = native + confined
    ways = sum(math.comb(runs, count) * math.comb(runs, total - count)
               for count in range(confined, total + 1))
    return ways / math.comb(2 * runs, total)


def is_worse_confined(name: str, failed_confined: bool, repeat: Repeat) -> bool:
    native, confined = repeat(name, False, REPEATS), repeat(name, True, REPEATS)
    print(f"  {name} fails {native} of {REPEATS} times natively, and {confined} confined")
    if native == 0:
        return failed_confined or confined > 0
    return chance_of_so_many(native, confined, REPEATS) < SIGNIFICANCE


def regressions(native: dict[str, bool], confined: dict[str, bool], repeat: Repeat,
                unsteady: Iterable[str] = ()) -> list[str]:
    """Takes whether each test passed in one run on each side. `unsteady` ones are always rated."""
    lost = {name for name in native if native[name] and not confined.get(name)}
    return [name for name in sorted(lost | (set(unsteady) & set(native)))
            if is_worse_confined(name, name in lost, repeat)]
