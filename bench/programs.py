"""What any job pays for being sandboxed: whole programs, under rdmashim and under runsc."""

from __future__ import annotations

import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from ratios import ratio
from results import BenchError

# All else is as Debian's build has it: the ptrace platform, and the host's files through its gofer.
RUNSC = ["runsc", "--network=none", "--ignore-cgroups", "do"]
FILES_IN_FOLDER = 1000
SAMPLE_BYTES = 2048
WORKERS = 8


class Work(NamedTuple):
    name: str
    command: list[str]
    prints: str = ""
    target: float | None = 1.03


def size_of(sample: Path) -> int:
    return len(sample.read_bytes())


def load(top: Path) -> None:
    with multiprocessing.Pool(WORKERS) as pool:
        print(sum(pool.imap_unordered(size_of, list(top.glob("*/*")), chunksize=64)))


def make_tree(top: Path, files: int) -> None:
    for number in range(files):
        folder = top / f"part-{number // FILES_IN_FOLDER}"
        folder.mkdir(exist_ok=True)
        (folder / f"sample-{number}").write_bytes(bytes(SAMPLE_BYTES))
    (top / "large").write_bytes(bytes(4 * SAMPLE_BYTES))


def seconds(prefix: list[str], work: Work) -> float:
    start = time.perf_counter()
    done = subprocess.run([*prefix, *work.command], capture_output=True, text=True, check=False)
    taken = time.perf_counter() - start
    if done.returncode != 0 or done.stdout.strip() != work.prints:
        raise BenchError(f"'{work.name}' failed under '{' '.join(prefix)}':\n"
                         f"{done.stdout}{done.stderr}")
    return taken


def compare(work: Work, sides: dict[str, list[str]], rounds: int) -> bool:
    """Prints a row, and returns whether rdmashim is within its target."""
    seconds([], work)  # to fill the page cache
    names = list(sides)
    times: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        for name in names[turn % len(names):] + names[:turn % len(names)]:
            times[name].append(seconds(sides[name], work))
    ratios = {name: ratio(times[name], times["native"]) for name in names[1:]}
    holds = work.target is None or ratios["rdmashim"].value <= work.target
    cells = [f"{statistics.median(times[name]) * 1e3:,.1f} ms" +
             (f", {ratios[name]}" if name in ratios else "") for name in names]
    target = "" if work.target is None else f"{'within' if holds else 'MISSES'} {work.target}"
    print("|", " | ".join([work.name, *cells, target]), "|", flush=True)
    return holds


def compare_all(confined: list[str], as_under_engine: list[str], with_runsc: bool, rounds: int,
                files: int) -> bool:
    sides: dict[str, list[str]] = {"native": [], "rdmashim": confined,
                                   "without Landlock, as under an engine": as_under_engine}
    if with_runsc:
        sides["runsc"] = RUNSC
        version = subprocess.check_output(["runsc", "--version"], text=True).splitlines()[0]
        print(f"\n{version}, as `{' '.join(RUNSC)}`. It replaces the kernel, and so guards much "
              "more than rdmashim does.")
    print(f"\n| Work | {' | '.join(sides)} | Target |\n{'|---' * (len(sides) + 2)}|")
    # runsc gives its sandbox a /tmp of its own.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as top:
        make_tree(Path(top), files)
        python = ["/usr/bin/python3", "-B"]
        return all([compare(work, sides, rounds) for work in (
            Work("a start", ["/bin/true"], target=None),
            Work("import torch", [*python, "-c", "import torch"]),
            Work(f"find, with a stat of {files:,} files",
                 ["find", top, "-type", "f", "-size", f"+{SAMPLE_BYTES}c"], f"{top}/large"),
            Work(f"{WORKERS} workers read those files", [*python, __file__, top],
                 str(files * SAMPLE_BYTES)))])


if __name__ == "__main__":
    load(Path(sys.argv[1]))
