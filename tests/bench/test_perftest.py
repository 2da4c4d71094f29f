"""The perftest benchmark: its parser, its statistics and its gate."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

BENCH = Path(__file__).resolve().parents[2] / "bench"
sys.path.insert(0, str(BENCH))

import perftest  # noqa: E402
from perftest_output import OutputError, parse  # noqa: E402
from ratios import ratio  # noqa: E402

RDMASHIM = sys.argv.pop(1)


def bandwidth_table(unit, row, between=""):
    return (f"---\n #bytes     #iterations    BW peak[{unit}]    BW average[{unit}]"
            f"   MsgRate[Mpps]\n{between} {row}\n---\n")


class Parts(unittest.TestCase):
    def test_bandwidth_in_each_unit(self):
        for unit, figure in (("MB/sec", "11920.93"), ("MiB/sec", "11920,93"), ("Gb/sec", "100.00")):
            text = bandwidth_table(unit, f"65536 5000 0.00 {figure}\t\t 0.190735",
                                   "Conflicting CPU frequency values detected: 1200 != 3000\n")
            self.assertAlmostEqual(parse(text).bandwidth / 12.5e9, 1, places=4)

    def test_the_more_exact_column_counts(self):
        figures = parse(bandwidth_table("MB/sec", "2 5 0.00 0.01 0.006123"))
        self.assertAlmostEqual(figures.rate, 6123)
        figures = parse(bandwidth_table("MB/sec", "8388608 5 0.00 41.25 0.000005"))
        self.assertEqual(figures.bandwidth, 41.25 * 2**20)

    def test_latency_in_each_layout(self):
        for text in (" #bytes #iterations t_min[usec] t_max[usec] t_typical[usec]\n 2 9 1 9 1.5",
                     " #bytes #iterations t_min[usec] t_max[usec] t_typical[usec] t_avg[usec] "
                     "t_stdev[usec] 99% percentile[usec] 99.9% percentile[usec]\n"
                     " 2 9 1.0 9.0 1.5 1.7 0.1 3.0 9.0",
                     " #bytes #iterations t_avg[usec] tps average\n 2 9 1.5 333333.00"):
            self.assertAlmostEqual(parse(text).latency, 1.5e-6)

    def test_what_cannot_be_read_is_an_error(self):
        for text in ("", "Couldn't connect", bandwidth_table("MB/sec", ""),
                     bandwidth_table("furlongs", "2 5 1.0 1.0 1.0"),
                     bandwidth_table("MB/sec", "2 5 0.00 0.00 0.000000"),
                     bandwidth_table("MB/sec", "2 5 0.00 -nan -nan")):
            with self.assertRaises(OutputError):
                parse(text)

    def test_a_run_that_loses_its_clock_is_repeated_twice_at_most(self):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.enterContext(mock.patch.dict(os.environ, PATH=f"{folder}:{os.environ['PATH']}"))
        (folder / "table").write_text(bandwidth_table("MB/sec", "2 5 0.00 0.01 0.006123"))
        (folder / "ib_write_bw").write_text(f"""#!/bin/sh
            case $* in *192.0.2.9) ;; *) echo Waiting for client; exec sleep 1 ;; esac
            cd {folder}; for loss in loss-*; do rm $loss 2>&- || exec cat table; break; done
            echo 'Correlation coefficient r^2: 0.767057 < 0.9' >&2; exit 1""")
        (folder / "ib_write_bw").chmod(0o755)
        args = argparse.Namespace(device="rxe0", flags=[], peer=None, address="192.0.2.9")

        def measure_after(losses):
            for number in range(losses):
                (folder / f"loss-{number}").touch()
            return perftest.measure(perftest.Case("write", "rate", 2), "native", args)

        self.assertAlmostEqual(measure_after(2), 6123)
        with self.assertRaisesRegex(perftest.BenchError, "Correlation"):
            measure_after(3)

    def test_an_interval_is_students(self):
        found = ratio([2, 4, 8], [1, 1, 1])
        self.assertAlmostEqual(found.value, 4)
        self.assertAlmostEqual(found.high / 4, 2 ** (4.30 / 3**0.5))


class Gate(unittest.TestCase):
    """Real perftest on Soft-RoCE, by counted instructions."""

    def bench(self, *words):
        return subprocess.run([sys.executable, "-B", BENCH / "perftest.py", "--guest=count",
                               "--cases=write rate 64 B", "--rounds=3", f"--out={self.out}",
                               f"--rdmashim={RDMASHIM}", *words], capture_output=True, text=True)

    def test_it_passes_the_same_build_and_catches_a_slower_one(self):
        self.out = Path(self.enterContext(tempfile.TemporaryDirectory()))
        first = self.bench()
        self.assertEqual(first.returncode, 0, first.stderr)
        baseline = self.out / "count.json"
        self.assertEqual(len(json.loads(baseline.read_text())["cases"][0]["confined"]), 3)
        self.assertIn("| write rate 64 B |", (self.out / "count.md").read_text())
        self.assertEqual(len(ElementTree.parse(self.out / "count.svg").findall("{*}polyline")), 2)

        same = self.bench(f"--baseline={baseline}")
        self.assertEqual(same.returncode, 0, same.stdout + same.stderr)

        # Tracing sends every doorbell the slow way.
        slow = self.out / "slow"
        slow.write_text(f'#!/bin/sh\nRDMASHIM_LOG=trace exec "{RDMASHIM}" "$@" 2>/dev/null\n')
        slow.chmod(0o755)
        caught = self.bench(f"--baseline={baseline}", f"--rdmashim={slow}")
        self.assertEqual(caught.returncode, 1, caught.stdout + caught.stderr)
        self.assertIn("Slower than the baseline: write rate 64 B", caught.stdout)

        for text, message in (("{", "cannot read the baseline"), ('{"version": 2}', "version 2")):
            baseline.write_text(text)
            self.assertIn(message, self.bench(f"--baseline={baseline}").stderr)


unittest.main()
