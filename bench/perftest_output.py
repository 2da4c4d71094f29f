"""Reads perftest's table, whichever version and units wrote it."""

from __future__ import annotations

import re
from typing import NamedTuple

COLUMN = re.compile(r"#\w+|(?:BW \w+|MsgRate|t_\w+|[\d.]+% percentile) ?\[[^]]*\]|tps average|\S+")
# perftest's "MB" has always been 2**20 bytes, and newer versions say so.
BYTES_PER_SECOND = {"MB/sec": 2.0**20, "MiB/sec": 2.0**20, "Gb/sec": 1e9 / 8}


class OutputError(Exception):
    pass


class Figures(NamedTuple):
    bandwidth: float | None = None  # bytes a second
    rate: float | None = None  # messages a second
    latency: float | None = None  # seconds


def digits(text: str) -> int:
    return len(text.replace(".", "").lstrip("0"))


def read_row(text: str) -> dict[str, str]:
    lines = text.splitlines()
    for at, line in enumerate(lines):
        if not line.lstrip().startswith("#bytes"):
            continue
        names = [name.replace(" [", "[") for name in COLUMN.findall(line)]
        # Warnings may come between the heading and its row.
        for cells in (later.replace(",", ".").split() for later in lines[at + 1:]):
            if len(cells) >= 3 and all(re.fullmatch(r"\d+(\.\d+)?", cell) for cell in cells[:3]):
                return dict(zip(names, cells))
    raise OutputError("there is no table with a '#bytes' heading and a row under it")


def parse(text: str) -> Figures:
    row = read_row(text)
    try:
        size = int(row["#bytes"])
        for name in ("t_typical[usec]", "t_avg[usec]"):
            if name in row:
                return Figures(latency=float(row[name]) / 1e6)
        column = next(name for name in row if name.startswith("BW average["))
        bandwidth = float(row[column]) * BYTES_PER_SECOND[column[len("BW average["):-1]]
        # Each is rounded to a few decimals, and one of them has kept more.
        if digits(row.get("MsgRate[Mpps]", "0")) > digits(row[column]):
            bandwidth = float(row["MsgRate[Mpps]"]) * 1e6 * size
    except (KeyError, StopIteration, ValueError) as error:
        raise OutputError(f"its columns or units are new: {row}") from error
    if not bandwidth > 0:
        raise OutputError(f"it measured nothing: {row}")
    return Figures(bandwidth=bandwidth, rate=bandwidth / size)
