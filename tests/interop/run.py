#!/usr/bin/env python3
"""Follows the docs on the real engines, in guests, and prints a table of what held."""

import argparse
import shutil
import subprocess
import sys
import time
import unittest
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "vm"))

import software  # noqa: E402
from cluster import EngineTest  # noqa: E402
from on_bench import Bench  # noqa: E402
from on_docker import Docker, DockerStart  # noqa: E402
from on_gpu import Gpu  # noqa: E402
from on_kubernetes import Kubernetes  # noqa: E402
from on_prometheus import Prometheus  # noqa: E402
from on_slurm import Slurm  # noqa: E402

ENGINES = {"docker": Docker, "docker-start": DockerStart, "kubernetes": Kubernetes, "slurm": Slurm,
           "prometheus": Prometheus, "gpu": Gpu, "bench": Bench}
MOST_SECONDS = 1200  # for each engine


def gather_files(build):
    """The package, and what the checks run. A guest keeps what it has seen of a folder."""
    files = build / "interop/files"
    shutil.rmtree(files, ignore_errors=True)
    subprocess.run(["cpack", "-B", files], cwd=build, check=True, stdout=subprocess.DEVNULL)
    for name in ("escapee", "escapee_static", "mpi_allreduce", "standin_pyxis.so"):
        shutil.copy(build / name, files)
    software.make_perftest_root(files / "perftest", build)
    software.save_image(files / "perftest", "perftest:latest", files / "perftest.tar")
    return files


def row(engine, held, seconds, text):
    print(f"{engine:<12} {'held' if held else 'FAILED':<7} {seconds:>4.0f} s  {text}", flush=True)


class Table(unittest.TestResult):
    def __init__(self, engine):
        super().__init__()
        self.engine = engine
        self.shown = 0

    def startTest(self, test):
        super().startTest(test)
        self.began = time.monotonic()

    def show_faults(self):
        faults, self.errors, self.failures = self.errors + self.failures, [], []
        for test, trace in faults:
            print(test, trace, sep="\n", file=sys.stderr, flush=True)
        self.shown += len(faults)
        return bool(faults)

    def stopTest(self, test):
        name = test.id().rpartition(".test_")[2].replace("_", " ")
        row(self.engine, not self.show_faults(), time.monotonic() - self.began, name)


def check(engine, words):
    case = ENGINES[engine]
    names = [name for name in vars(case) if name.startswith("test_") and
             (not words or any(word in name for word in words))]
    began = time.monotonic()
    table = unittest.TestSuite(map(case, names)).run(Table(engine))
    table.show_faults()
    seconds = time.monotonic() - began
    held = table.shown == 0 and 0 < table.testsRun == len(names) and seconds <= MOST_SECONDS
    row(engine, held, seconds, f"all {len(names)} checks and the set-up, within {MOST_SECONDS} s")
    return held


def main():
    parser = argparse.ArgumentParser(prog="./dev interop", description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("engine", nargs="?", choices=ENGINES)
    parser.add_argument("-k", action="append", metavar="WORD", help="only checks with it in name")
    parser.add_argument("--keep", action="store_true", help="leave the guests running")
    args = parser.parse_args()
    EngineTest.build = args.build.resolve()
    EngineTest.files = gather_files(EngineTest.build)
    EngineTest.keep = args.keep
    held = [check(engine, args.k) for engine in ([args.engine] if args.engine else ENGINES)]
    print(*EngineTest.figures, sep="\n")
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
