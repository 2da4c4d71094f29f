#!/usr/bin/env python3
"""Runs perftest natively and confined, in rotating order, and reports the ratios.

Flags after -- go to perftest, as in: -- -x 3 --use_cuda=0 --use_cuda_dmabuf
"""

from __future__ import annotations

import argparse
import fnmatch
import functools
import itertools
import json
import os
import platform
import shlex
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import perftest_report as report
from perftest_output import OutputError, parse
from results import BenchError, Results, load_baseline, paired_rounds, publish

ROOT = Path(__file__).resolve().parent.parent
CLOCKS = {"wall": "wall clock", "count": "counted instructions"}
GUEST_CPUS = {"wall": "-accel tcg,thread=multi -smp 2",
              "count": "-accel tcg -smp 1 -icount shift=2,sleep=off"}
PATIENCE_SECONDS = 300
# After its transfer perftest times the CPU's clock, and gives up if it is preempted meanwhile.
LOST_CLOCK = "Correlation coefficient r^2"
PORTS = itertools.cycle(range(18600 + os.getpid() % 20 * 500, 19100 + os.getpid() % 20 * 500))


class Case(NamedTuple):
    verb: str
    metric: str
    size: int
    qps: int = 1
    rdma_cm: bool = False

    @property
    def name(self) -> str:
        return (f"{self.verb} {self.metric} {report.size_text(self.size)}" +
                f", {self.qps} QPs" * (self.qps > 1) + ", rdma_cm" * self.rdma_cm)

    def command(self, software: bool) -> list[str]:
        # About as long for each size.
        messages, total = (2000, 2**24) if software else (500_000, 2**34)
        count = max(5, min(messages, total // self.size) // self.qps)
        kind = ["lat"] if self.metric == "latency" else ["bw", "-q", str(self.qps), "--noPeak"]
        return [f"ib_{self.verb}_{kind[0]}", *kind[1:], "-F", "-s", str(self.size), "-n",
                str(count // 4 if kind == ["lat"] else count), *["-R"] * self.rdma_cm]


def all_cases() -> list[Case]:
    return [case for verb in ("write", "read", "send") for case in (
        *(Case(verb, "rate", size) for size in (2, 64)),
        *(Case(verb, "bandwidth", size) for size in (2**12, 2**16, 2**20, 2**23)),
        Case(verb, "rate", 64, qps=16), Case(verb, "bandwidth", 2**16, rdma_cm=True),
        Case(verb, "latency", 2))]


def on_peer(words: list[str], args: argparse.Namespace) -> list[str]:
    """Killing ssh does not kill its command, so that is made to end with its input."""
    script = ('exec 3<&0; "$@" & server=$!; { read -r _; kill $server; } <&3 >&- 2>&- & '
              'reader=$!; wait $server; status=$?; kill $reader 2>&-; exit $status')
    return [*shlex.split(args.ssh), args.peer, shlex.join(["sh", "-c", script, "sh", *words])]


def wait_for_server(server: subprocess.Popen[str], args: argparse.Namespace) -> None:
    """It prints this banner just before it listens."""
    assert server.stdout
    said = ""
    while "Waiting for client" not in said:
        line = server.stdout.readline()
        if not line:
            remedy = (f" on {args.peer}; check that --ssh reaches it, and that it has perftest, "
                      f"{args.device} and {args.rdmashim}" if args.peer else "")
            raise BenchError(f"the server did not start{remedy}:\n{said}")
        said += line
    time.sleep(0.5 if args.peer else 0.05)


def measure(case: Case, side: str, args: argparse.Namespace, tries: int = 3) -> float:
    prefix = [args.rdmashim, "run", "--"] if side == "confined" else []
    words = ["stdbuf", "-oL", *prefix, *case.command(args.device.startswith(("rxe", "siw"))),
             "-d", args.device, "-p", str(next(PORTS)), *args.flags]
    serve = on_peer(words, args) if args.peer else words
    with subprocess.Popen(serve, stdin=subprocess.PIPE, stdout=subprocess.PIPE,
                          stderr=subprocess.STDOUT, text=True) as server:
        try:
            wait_for_server(server, args)
            # With rdma_cm the banner comes well before the server listens.
            for pause in (0, 0.3, 1, 3):
                time.sleep(pause)
                client = subprocess.run([*words, args.address], capture_output=True, text=True,
                                        timeout=PATIENCE_SECONDS, check=False)
                lost_clock = LOST_CLOCK in client.stderr
                if client.returncode == 0 or lost_clock or server.poll() is not None:
                    break
            if lost_clock and tries > 1:
                server.kill()
                return measure(case, side, args, tries - 1)
            if client.returncode != 0:
                raise BenchError(f"`{shlex.join(words)}` failed:\n{client.stdout}{client.stderr}")
            server.communicate(timeout=PATIENCE_SECONDS)
        finally:
            server.kill()
    try:
        value: float | None = getattr(parse(client.stdout), case.metric)
        if not value:
            raise OutputError(f"it has no {case.metric}")
    except OutputError as error:
        raise BenchError(f"cannot read perftest's output, as {error}:\n{client.stdout}") from error
    return value


def run_here(args: argparse.Namespace) -> Results:
    cases = [case for case in all_cases()
             if any(fnmatch.fnmatchcase(case.name, pattern) for pattern in args.cases or ["*"])]
    if not args.peer and len(os.sched_getaffinity(0)) == 1:
        # Where both ends spin, one core would measure its scheduler's time slice.
        cases = [case for case in cases if case.verb == "read" or
                 (case.verb == "write" and case.metric != "latency")]
    if not cases:
        raise BenchError("no case matches; their names are like 'write bandwidth 64 KiB'")
    rows = [{"name": case.name, **case._asdict(),
             **paired_rounds(f"[{number}/{len(cases)}] {case.name}", args.rounds,
                             functools.partial(measure, case, args=args))}
            for number, case in enumerate(cases, 1)]
    return {"version": report.VERSION, "clock": CLOCKS[args.clock], "rounds": args.rounds,
            "machine": f"{args.device} on Linux {platform.release()}, cores: {os.cpu_count()}" +
                       (f", with {args.peer}" if args.peer else ""),
            "peer": args.peer, "flags": args.flags, "cases": rows}


def rerun_by_count(script: str, build: Path, cpu: str = GUEST_CPUS["count"]) -> int:
    """Runs `script BUILD --here` in a guest that counts instructions, and returns its status."""
    return subprocess.call([sys.executable, ROOT / "tests/vm/guest.py", "run", "/usr/bin/python3",
                            "-B", script, build, "--here"],
                           env={**os.environ, "RDMASHIM_VM_CPU": cpu})


def run_in_guest(clock: str, args: argparse.Namespace) -> Results:
    command = ["python3", str(ROOT / "tests/vm/guest.py"), "run", "/usr/bin/python3", "-B",
               __file__, "--print-json", "--device=rxe0", "--address=192.0.2.1",
               f"--clock={clock}", f"--rounds={args.rounds}",
               f"--rdmashim={args.rdmashim}",
               *(f"--cases={one}" for one in args.cases or []), "--", "-x", "1", *args.flags]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=False,
                          env={**os.environ, "RDMASHIM_VM_CPU": GUEST_CPUS[clock]})
    if done.returncode != 0:
        raise BenchError("the run in the guest failed")
    results: Results = json.loads(done.stdout)
    results["machine"] = f"Soft-RoCE in an emulated guest: {results['machine']}"
    return results


def active_device() -> str | None:
    ports = sorted(Path("/sys/class/infiniband").glob("*/ports/1/state"))
    return next((port.parents[2].name for port in ports if "ACTIVE" in port.read_text()), None)


def program_path(name: str) -> str:
    """The peer and the guest do not share this folder. A bare name is left to $PATH."""
    return os.path.abspath(name) if "/" in name else name


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    add = parser.add_argument
    add("--device", help="by default the first that is active; with none, a guest's Soft-RoCE")
    add("--guest", choices=[*CLOCKS, "both"], help="measure in a guest, by this clock")
    add("--peer", help="run each server on this host, which has rdmashim at the same path")
    add("--ssh", default="ssh", help="how to reach the peer")
    add("--address", help="the server's address on the NIC's network; rdma_cm cases need it")
    add("--cases", action="append", metavar="GLOB", help="such as 'write*'; may be repeated")
    add("--rounds", type=int, default=5)
    add("--baseline", type=Path, help="exit 1 if slower than in this earlier .json")
    add("--out", type=Path, default=ROOT / "build/bench-results", help="the folder for the reports")
    add("--rdmashim", type=program_path, default=str(ROOT / "build/rdmashim"))
    add("--clock", choices=list(CLOCKS), default="wall", help=argparse.SUPPRESS)
    add("--print-json", action="store_true", help=argparse.SUPPRESS)
    add("flags", nargs="*", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rounds < 2:
        parser.error("an interval needs --rounds of at least 2")
    args.device = args.device or active_device()
    if args.peer and (args.guest or not args.device):
        parser.error("--peer needs a NIC of this machine; leave --guest out, and check `rdma link`")
    args.address = args.address or args.peer or "127.0.0.1"
    return args


def main() -> int:
    args = parse_arguments()
    baseline = load_baseline(args.baseline, report.VERSION, report.table) if args.baseline else None
    if args.print_json:
        print(json.dumps(run_here(args)))
        return 0
    guest = args.guest or (None if args.device else "both")
    clocks = [clock for clock in CLOCKS if guest in (clock, "both")]
    if baseline and guest == "both":
        clocks = [clock for clock in clocks if CLOCKS[clock] == baseline["clock"]]
    slower = False
    for clock in clocks or ["wall"]:
        results = run_in_guest(clock, args) if guest else run_here(args)
        slower |= publish(results, report.table(results), report.plot(results), args.out / clock,
                          baseline)
    return int(slower)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (BenchError, OSError, subprocess.TimeoutExpired) as failure:
        print(f"\nbench: {failure}", file=sys.stderr)
        sys.exit(2)
