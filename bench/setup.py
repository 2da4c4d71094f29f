#!/usr/bin/env python3
"""Times what a job's ranks do as they start, natively and confined, and reports the ratios.

By default it runs in a guest with one core, whose clock counts a nanosecond for each instruction.
The sleeps in firmware are modelled by the stand-in NIC, and are not taken from a real one. It exits
1 if a target is missed.
"""

from __future__ import annotations

import argparse
import contextlib
import fnmatch
import functools
import json
import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import setup_report as report
import trips
from perftest import CLOCKS, GUEST_CPUS, program_path
from pod import in_pod
from results import BenchError, Results, load_baseline, paired_rounds, publish

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT / "tests/vm"))
from conda import NCCL, conda_prefix, nccl_transport  # noqa: E402
from guest import COUNTING_CPU  # noqa: E402

CPUS = {**GUEST_CPUS, "count": COUNTING_CPU}
DELAY = Path("/sys/module/standin_nic/parameters/command_delay_us")
POLICY = Path("/run/setup.toml")
QUOTAS = 'limits = {contexts = 16, pds = 16, cqs = 16, qps = 4096, pinned_memory = "1 GiB"}'
LOG = '[audit]\nfile = "/run/setup.jsonl"'
SETTINGS = 'set = {gid = "auto", traffic_class = 106, service_level = 3}'
PINNED = 'limits.pinned_memory = "64 MiB"'
# For each work of bench/clients.cc: its packages, and its variables, of which none names a GID.
CLIENTS = {
    # The first scans the GID table for each end of a connection, and the second does not.
    "nccl-2.30": (("nccl=2.30.7",), "NCCL_IB_HCA=rxe0 NCCL_SOCKET_IFNAME=rd0"),
    "nccl-2.32": ((NCCL,), "NCCL_IB_HCA=rxe0 NCCL_SOCKET_IFNAME=rd0"),
    "ucx": (("ucx=1.22", "libfabric=2.6"),
            "UCX_NET_DEVICES=rxe0:1 UCX_TLS=rc_verbs,ud_verbs UCX_UD_VERBS_ETH_DGID_CHECK=n"),
    "libfabric": (("ucx=1.22", "libfabric=2.6"), ""),
}


class Case(NamedTuple):
    name: str
    work: str
    ranks: int
    each: int
    delay_us: int = 0
    rules: str = ""
    target: float | None = None
    where: str = "standin0"
    # With this the case adds [rdma.set] to its rules, and is compared with those rules alone.
    settings: str = ""
    # With this the rules are those of a launch inside a pod.
    nested: bool = False


def all_cases() -> list[Case]:
    targets = {(8, 300): 1.25, (32, 300): 2.5, (32, 1000): 1.15}
    return [
        *(Case(f"NCCL {version}'s IB transport, 256 connections", f"nccl-{version}", 1, 256,
               target=1.1) for version in ("2.30", "2.32")),
        Case("UCX, 64 endpoints", "ucx", 1, 64),
        Case("libfabric, 64 connections", "libfabric", 1, 64, where="192.0.2.1"),
        *(Case(f"modify_qp, ranks: {ranks}, sleeps: {delay} µs", "modify", ranks, 200, delay,
               target=targets.get((ranks, delay)))
          for delay in (300, 1000) for ranks in report.RANKS),
        Case("crowd: modify_qp on Soft-RoCE", "modify", 64, 100, where="rxe0"),
        *(Case(f"crowd: modify_qp, sleeps: {delay} µs", "modify", 64, 100, delay)
          for delay in (300, 5000)),
        Case("all-to-all", "all-to-all", 8, 512, 300,
             f'peers = ["self", "lid:1-48"]\n{QUOTAS}', 1.2),
        Case("all-to-all, with self as the only peer", "all-to-all", 8, 512, 300,
             f'peers = ["self"]\n{QUOTAS}', 1.25),
        Case("all-to-all, in a nested launch", "all-to-all", 8, 512, 300,
             f'peers = ["self", "lid:1-48"]\n{QUOTAS}', nested=True),
        Case("all-to-all, with no rules", "all-to-all", 8, 512, 300),
        Case("all-to-all, with a log", "all-to-all", 8, 512, 300,
             f'peers = ["self", "lid:1-48"]\n{QUOTAS}\n{LOG}'),
        Case("rdma_cm on Soft-RoCE", "cm", 2, 1000, target=2.0, where="192.0.2.1"),
        Case("rdma_cm on Soft-RoCE, with peer rules", "cm", 2, 1000, where="192.0.2.1",
             rules='peers = ["192.0.2.0/24"]'),
        Case("rdma_cm on Soft-RoCE, with a log", "cm", 2, 1000, where="192.0.2.1", rules=LOG),
        Case("rdma.set against none: all-to-all", "all-to-all", 8, 512, 300,
             f'peers = ["self", "lid:1-48"]\n{QUOTAS}', 1.05, settings=SETTINGS),
        Case("rdma.set against none: all-to-all on Soft-RoCE", "all-to-all", 8, 512,
             target=1.05, where="rxe0", settings=SETTINGS),
        Case("rdma.set against none: rdma_cm on Soft-RoCE", "cm", 2, 1000, target=1.05,
             where="192.0.2.1", settings=SETTINGS),
        Case("registering", "register", 8, 200, 0, PINNED, 1.5),
        Case("registering, sleeps: 300 µs", "register", 8, 200, 300, PINNED, 1.5),
    ]


def command_of(case: Case, each: int, args: argparse.Namespace) -> list[str]:
    if case.work not in CLIENTS:
        return [args.program, case.work, case.where, str(case.ranks), str(each)]
    prefix, *more = json.loads(args.clients)[case.work]
    return ["env", f"LD_LIBRARY_PATH={prefix}/lib", *CLIENTS[case.work][1].split(),
            str(Path(args.program).with_name("clients")), case.work.split("-")[0], str(each), *more,
            *([case.where] if case.work == "libfabric" else [])]


def run(case: Case, side: str, args: argparse.Namespace, each: int,
        traced: bool = False) -> subprocess.CompletedProcess[str]:
    DELAY.write_text(str(case.delay_us))
    is_confined = side == "confined"
    POLICY.write_text(f"[rdma]\n{case.rules}\n{case.settings if is_confined else ''}\n")
    command = command_of(case, each, args)
    rdmashim = args.rdmashim if is_confined or case.settings else args.against
    if rdmashim:
        command = [*(["env", "RDMASHIM_LOG=trace"] if traced else []), rdmashim, "run",
                   f"--policy={POLICY}", "--", *command]
    build = Path(rdmashim or "").parent
    with (in_pod(build / "rdmashim-runtime", command, [build, Path(args.program).parent, POLICY])
          if case.nested and rdmashim else contextlib.nullcontext(command)) as words:
        done = subprocess.run(words, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise BenchError(f"'{case.name}' failed on the {side} side:\n{done.stderr[-4000:]}")
    return done


def measure(case: Case, side: str, args: argparse.Namespace) -> float:
    return float(run(case, side, args, case.each).stdout.splitlines()[-1])


def count_trips(case: Case, args: argparse.Namespace) -> dict[str, dict[str, float]]:
    """For a work that makes connections. It also brings the libraries into the guest's memory."""
    if case.work in ("modify", "register"):
        return {}
    one_rank = case._replace(ranks=1) if case.work == "all-to-all" else case
    return trips.by_command(lambda each: run(one_rank, "confined", args, each, True).stderr)


def run_here(cases: list[Case], args: argparse.Namespace) -> Results:
    subprocess.run(["insmod", "/run/standin/standin_nic.ko"], check=True)
    subprocess.run(["mount", "-t", "tracefs", "none", trips.TRACING], check=True)
    rows = [{**case._asdict(), "metric": "seconds", "trips": count_trips(case, args),
             **paired_rounds(f"[{number}/{len(cases)}] {case.name}", args.rounds,
                             functools.partial(measure, case, args=args))}
            for number, case in enumerate(cases, 1)]
    return {"version": report.VERSION, "clock": CLOCKS[args.clock], "rounds": args.rounds,
            "machine": f"An emulated guest on Linux {platform.release()}, cores: {os.cpu_count()}",
            "sleeps": "modelled", "against": args.against, "cases": rows}


def fetch_clients(cases: list[Case]) -> dict[str, list[str]]:
    """Each one's prefix, and then its further arguments."""
    prefixes = {work: conda_prefix(CLIENTS[work][0])
                for work in CLIENTS.keys() & {case.work for case in cases}}
    return {work: [str(prefix), *(nccl_transport(prefix) if "nccl" in work else [])]
            for work, prefix in prefixes.items()}


def run_in_guest(cases: list[Case], args: argparse.Namespace) -> Results:
    command = [sys.executable, str(ROOT / "tests/vm/guest.py"), "run", "/usr/bin/python3", "-B",
               __file__, "--print-json", f"--rounds={args.rounds}", f"--rdmashim={args.rdmashim}",
               f"--program={args.program}", f"--clients={json.dumps(fetch_clients(cases))}",
               f"--clock={args.clock}", *([f"--against={args.against}"] if args.against else []),
               *(f"--cases={one}" for one in args.cases or [])]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=False,
                          env={**os.environ, "RDMASHIM_VM_CPU": CPUS[args.clock]})
    if done.returncode != 0:
        raise BenchError("the run in the guest failed")
    results: Results = json.loads(done.stdout)
    return results


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev bench setup", description=__doc__)
    add = parser.add_argument
    add("--cases", action="append", metavar="GLOB", help="such as 'modify*'; may be repeated")
    add("--rounds", type=int, default=3)
    add("--clock", choices=list(CLOCKS), default="count",
        help="counted instructions on one core, or the wall clock on two, where no target applies")
    add("--against", type=program_path, metavar="RDMASHIM",
        help="compare with this other build, and not with native; no target applies")
    add("--baseline", type=Path, help="exit 1 if slower than in this earlier .json")
    add("--out", type=Path, default=ROOT / "build/bench-results", help="the folder for the reports")
    add("--rdmashim", type=program_path, default=str(ROOT / "build/rdmashim"))
    add("--program", type=program_path, default=str(ROOT / "build/setup"),
        help=argparse.SUPPRESS)
    add("--clients", help=argparse.SUPPRESS)
    add("--print-json", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rounds < 2:
        parser.error("an interval needs --rounds of at least 2")
    return args


def main() -> int:
    args = parse_arguments()
    cases = [case for case in all_cases()
             if any(fnmatch.fnmatchcase(case.name, pattern) for pattern in args.cases or ["*"])]
    if not cases:
        raise BenchError("no case matches; their names are:\n" +
                         "\n".join(case.name for case in all_cases()))
    if args.against or args.clock != "count":
        cases = [case._replace(target=None) for case in cases]
    if args.print_json:
        print(json.dumps(run_here(cases, args)))
        return 0
    baseline = load_baseline(args.baseline, report.VERSION, report.table) if args.baseline else None
    results = run_in_guest(cases, args)
    slower = publish(results, report.table(results), report.plot(results), args.out / "setup",
                     baseline)
    return int(slower or any(map(report.misses, results["cases"])))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (BenchError, OSError) as failure:
        print(f"\nbench: {failure}", file=sys.stderr)
        sys.exit(2)
