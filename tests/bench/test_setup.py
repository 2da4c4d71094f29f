"""The benchmark of a job's start: its reports, its gate, and one of its targets."""

import argparse
import contextlib
import io
import json
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

BENCH = Path(__file__).resolve().parents[2] / "bench"
sys.path.insert(0, str(BENCH))

import setup  # noqa: E402
from results import BenchError  # noqa: E402

BUILD = Path(sys.argv.pop(1))


class Reports(unittest.TestCase):
    """With made-up times in place of the guest's."""

    def setUp(self):
        self.out = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.said = self.enterContext(contextlib.redirect_stdout(io.StringIO()))
        self.enterContext(contextlib.redirect_stderr(io.StringIO()))

    def bench(self, confined, *words):
        def measure(case, side, args):
            return confined if side == "confined" and not case.settings else 1.0

        with (mock.patch.object(sys, "argv", ["setup", f"--out={self.out}", *words]),
              mock.patch.object(setup, "measure", measure), mock.patch("subprocess.run"),
              mock.patch.object(setup, "run_in_guest",
                                lambda cases, args: setup.run_here(cases, args)),
              mock.patch.object(setup, "count_trips", lambda case, args: {})):
            return setup.main()

    def test_the_plot_has_a_point_for_each_number_of_ranks_and_says_what_is_modelled(self):
        self.assertEqual(self.bench(1.05), 0)
        lines = ElementTree.parse(self.out / "setup.svg").findall("{*}polyline")
        self.assertEqual([len(line.get("points").split()) for line in lines], [6, 6])
        for suffix in ("svg", "md", "json"):
            self.assertIn("modelled", (self.out / f"setup.{suffix}").read_text())

    def test_a_missed_target_fails(self):
        self.assertEqual(self.bench(1.26), 1)
        self.assertIn("MISSES 1.25", self.said.getvalue())
        self.assertIn("within 2.0", self.said.getvalue())

    def test_the_gate_catches_a_slower_run_that_meets_every_target(self):
        self.bench(1.0)
        gate = f"--baseline={self.out}/setup.json"
        self.assertEqual(self.bench(1.01, gate), 0)
        for _ in range(2):
            self.assertEqual(self.bench(1.09, gate), 1)
        self.assertIn("Slower than the baseline: all-to-all", self.said.getvalue())

    def test_another_build_takes_the_place_of_native_and_of_its_targets(self):
        against = f"--against={sys.executable}"
        self.assertEqual(self.bench(1.26, against), 0)
        self.assertIn("Confined / another build", self.said.getvalue())
        with self.assertRaisesRegex(BenchError, "differ in --against"):
            self.bench(1.0, f"--baseline={self.out}/setup.json")

        args = argparse.Namespace(rdmashim="/new/rdmashim", against="/old/rdmashim", program="work")
        with (mock.patch.multiple(setup, DELAY=self.out / "delay", POLICY=self.out / "policy"),
              mock.patch("subprocess.run", return_value=mock.Mock(returncode=0)) as run):
            for side in ("native", "confined", "control"):
                setup.run(setup.Case("made up", "modify", 1, 1), side, args, 1)
        self.assertEqual([call.args[0][0] for call in run.call_args_list],
                         ["/old/rdmashim", "/new/rdmashim", "/old/rdmashim"])

    def test_trips_are_told_from_commands_and_from_the_start(self):
        def trace(connections):
            return "rdmashim: [7] fd 3 alloc_pd() = 0 [2 trips]\n" + connections * (
                "rdmashim: [7] fd 3 QUERY_GID_ENTRY(port=1) = -1 (No data) [0 trips]\n" * 5 +
                "rdmashim: [7] fd 3 modify_qp(qp_state=RTR) = 0, sl 0 set to 3\nother (output)\n")

        with mock.patch.object(setup.trips, "count", lambda run: setup.trips.in_trace(run())):
            case = {"name": "made up", "trips": setup.trips.by_command(trace)}
        self.assertEqual(setup.report.table_of_trips({"cases": [case]})[-1],
                         "| made up | 2 | 1.0 | modify_qp 1, QUERY_GID_ENTRY 0 of 5 |")

    def test_bad_input_is_named(self):
        for text in ("", "[]", '{"version": 1, "cases": 3}', '{"version": 2}'):
            (self.out / "other.json").write_text(text)
            with self.assertRaisesRegex(BenchError, "other.json"):
                self.bench(1.1, f"--baseline={self.out}/other.json")
        with self.assertRaisesRegex(BenchError, "no case matches(?s:.*)all-to-all"):
            self.bench(1.1, "--cases=none")


class InGuest(unittest.TestCase):
    def test_eight_ranks_overlap_their_sleeps(self):
        out = Path(self.enterContext(tempfile.TemporaryDirectory()))
        done = subprocess.run([sys.executable, "-B", BENCH / "setup.py", "--rounds=2",
                               "--cases=modify_qp, ranks: 8, sleeps: 300*", f"--out={out}",
                               f"--rdmashim={BUILD}/rdmashim", f"--program={BUILD}/setup"],
                              capture_output=True, text=True)
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        case, = json.loads((out / "setup.json").read_text())["cases"]
        self.assertGreater(min(case["native"]), 200 * 300e-6, "the stand-in did not sleep")
        self.assertLessEqual(case["ratio"][0], 1.25)


unittest.main()
