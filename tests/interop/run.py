#!/usr/bin/env python3
"""Follows the docs on the real engines, in guests, and prints a table of what held."""

import argparse
import contextlib
import importlib
import re
import shutil
import subprocess
import sys
import time
import unittest
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "vm"))

import debian13  # noqa: E402
import guest  # noqa: E402
import local  # noqa: E402
import software  # noqa: E402
from cluster import HERE, SYSTEMS, EngineTest  # noqa: E402

MOST_SECONDS = {"debian-12": 1200, "debian-13": 1500}  # for each engine
TARGETS = ("shim", "rdmashim", "rdmashim-runtime", "packaged_agent",
           "spank_rdmashim", "pam_rdmashim", "escapee",
           "escapee_static", "mpi_allreduce", "qp_puppet", "standin_pyxis")


def checks_of(case):
    """In the order in which they are written, those of a base first."""
    return list(dict.fromkeys(name for base in reversed(case.__mro__) for name in vars(base)
                              if name.startswith("test_")))


def find_engines():
    """Each class of on_*.py whose name does not end in Test. DockerStart is docker-start."""
    return {re.sub(r"\B([A-Z])", r"-\1", name).lower(): case
            for file in sorted(HERE.glob("on_*.py"))
            for name, case in vars(importlib.import_module(file.stem)).items()
            if isinstance(case, type) and issubclass(case, EngineTest)
            and case.__module__ == file.stem and not name.endswith("Test")}


@contextlib.contextmanager
def slurm_headers_of(system, build):
    """A SPANK plug-in loads only in the release of Slurm whose headers it was built with."""
    if system == local.SYSTEM:
        yield
        return
    local.call("cmake", f"-Dspank_headers={debian13.unpacked('libslurm-dev')}/usr/include", build)
    try:
        yield
    finally:
        local.call("cmake", "-Uspank_headers", build)


def gather_files(system, build, files, cases):
    """The package, and what the checks run. A guest keeps what it has seen of a folder."""
    targets = {target for case in cases for target in case.targets}
    formats = {one for case in cases for one in case.package_formats}
    shutil.rmtree(files, ignore_errors=True)
    with slurm_headers_of(system, build):
        subprocess.run(["cmake", "--build", build, "--target", *TARGETS, *targets], check=True,
                       stdout=sys.stderr)
        local.call("cpack", "-G", ";".join(formats), "-B", files, cwd=build)
        for name in ("escapee", "escapee_static", "mpi_allreduce", "qp_puppet", "standin_pyxis.so"):
            shutil.copy(build / name, files)
    software.make_perftest_root(files / "perftest", build)
    software.save_image(files / "perftest", "perftest:latest", files / "perftest.tar")


def row(engine, held, seconds, text):
    print(f"{engine:<18} {'held' if held else 'FAILED':<7} {seconds:>4.0f} s  {text}", flush=True)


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


def check(engine, case, words):
    names = [name for name in checks_of(case) if not words or any(word in name for word in words)]
    case.download()
    began = time.monotonic()
    table = unittest.TestSuite(map(case, names)).run(Table(engine))
    table.show_faults()
    seconds = time.monotonic() - began
    most = MOST_SECONDS[case.system]
    held = table.shown == 0 and 0 < table.testsRun == len(names) and seconds <= most
    row(engine, held, seconds, f"all {len(names)} checks and the set-up, within {most} s")
    return held


def parse_arguments(engines):
    parser = argparse.ArgumentParser(prog="./dev interop", description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("engine", nargs="?", choices=engines)
    parser.add_argument("--system", choices=SYSTEMS, default=local.SYSTEM,
                        help="of the guests; debian-13 has systemd and the newest kernel")
    parser.add_argument("-k", action="append", metavar="WORD", help="only checks with it in name")
    parser.add_argument("--keep", action="store_true", help="leave the guests running")
    kept = parser.add_argument_group("with guests that were kept").add_mutually_exclusive_group()
    kept.add_argument("--reuse", action="store_true", help="run the checks there, on a new build")
    kept.add_argument("--on", nargs=2, metavar=("NODE", "SCRIPT"), help="run this there as root")
    kept.add_argument("--stop", action="store_true", help="stop them")
    args = parser.parse_args()
    if local.SYSTEM not in SYSTEMS:
        parser.error("the engines come from this machine's mirror, so it must run Debian 12 or 13")
    if args.system == "debian-12" != local.SYSTEM:
        parser.error("a guest of debian-12 has this machine's files, so it must run Debian 12")
    if args.engine and args.system not in engines[args.engine].systems:
        parser.error(f"{args.engine} needs --system {engines[args.engine].systems[0]}")
    if args.on and not args.engine:
        parser.error("--on needs an engine")
    if args.on and args.on[0] not in (f"node{number + 1}"
                                      for number in range(len(engines[args.engine].cores))):
        parser.error(f"{args.engine} has no {args.on[0]}")
    return args


def main():
    engines = find_engines()
    args = parse_arguments(engines)
    chosen = {name: case for name, case in engines.items()
              if args.engine in (None, name) and args.system in case.systems}
    EngineTest.system = args.system
    EngineTest.has_systemd = args.system == "debian-13"
    EngineTest.build = build = args.build.resolve()
    EngineTest.files = build / "interop" / args.system / "files"
    EngineTest.keep, EngineTest.reuse = args.keep, args.reuse
    nodes = [node for case in chosen.values() for node in case.find_nodes()]
    if args.stop:
        for node in nodes:
            guest.stop(node.state)
        return 0
    if args.on:
        node, = (one for one in nodes if one.name == args.on[0])
        status, text = node.attempt(args.on[1], 600)
        print(text, end="")
        return status
    gather_files(args.system, build, EngineTest.files, chosen.values())
    held = [check(name, case, args.k) for name, case in chosen.items()]
    print(*EngineTest.figures, sep="\n")
    return 0 if all(held) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (guest.GuestError, local.ImageError, subprocess.CalledProcessError) as failure:
        sys.exit(f"interop: {failure}")
