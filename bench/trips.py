"""Counts a confined program's trips to the broker, by command. It runs as root in the guest."""

from __future__ import annotations

import re
from collections import Counter
from pathlib import Path
from typing import Callable

TRACING = Path("/sys/kernel/tracing")
RECEIVE = 0xc0502100  # SECCOMP_IOCTL_NOTIF_RECV
TRACE_LINE = re.compile(r"^rdmashim: \[\d+\] fd \d+ (\w+)\(.*?(?: \[(\d+) trips\])?$", re.MULTILINE)
OTHERS = "all other calls"
# Of connections. The first few are not like the rest.
FEW, MORE = 4, 12


def in_trace(text: str) -> dict[str, Counter[str]]:
    found: dict[str, Counter[str]] = {"commands": Counter(), "trips": Counter()}
    for command, trips in TRACE_LINE.findall(text):
        found["commands"][command] += 1
        found["trips"][command] += int(trips or 1)
    return found


def count(run: Callable[[], str]) -> dict[str, Counter[str]]:
    """`run` returns the program's trace. The total is the kernel's, and not the shim's word."""
    event = TRACING / "events/syscalls/sys_enter_ioctl"
    (event / "filter").write_text(f"cmd == {RECEIVE}")
    (TRACING / "trace").write_text("")
    (event / "enable").write_text("1")
    try:
        found = in_trace(run())
    finally:
        (event / "enable").write_text("0")
    stats = "".join(one.read_text() for one in TRACING.glob("per_cpu/*/stats"))
    total = sum(map(int, re.findall(r"(?m)^(?:entries|overrun): (\d+)", stats)))
    found["trips"][OTHERS] = total - sum(found["trips"].values())
    return found


def by_command(run: Callable[[int], str]) -> dict[str, dict[str, float]]:
    """`run` makes so many connections. The trips "at the start" are those that do not recur."""
    few, more = count(lambda: run(FEW)), count(lambda: run(MORE))

    def each(kind: str, command: str) -> float:
        return (more[kind][command] - few[kind][command]) / (MORE - FEW)

    return {command: {"commands": each("commands", command), "trips": each("trips", command),
                      "at_start": few["trips"][command] - FEW * each("trips", command)}
            for command in more["trips"]}
