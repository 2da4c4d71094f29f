"""This build opens the policies, audit logs and benchmark results of every release, whole.

Arguments: the folder of the built programs, and the source folder.
"""

import json
import sys
import tempfile
import unittest
from pathlib import Path

import facts
from programs import Programs, benchmark_command
from releases import ReleaseTest, all_releases, keys_in, load, with_changed_defaults

PROGRAMS = Programs(sys.argv.pop(1))
SOURCE = sys.argv.pop(1)

# Stands in for both ends of perftest, and is slower by the factor that it is told.
PERFTEST = """#!/bin/sh
echo 'Waiting for client'
case $0 in
  *_lat) printf ' #bytes #iterations t_avg[usec] tps average\\n 2 9 %s 1\\n' "${SLOWER:-1}" ;;
  *) printf ' #bytes #iterations BW peak[MB/sec] BW average[MB/sec] MsgRate[Mpps]\\n'
     echo " 65536 9 0 $((1000000 / ${SLOWER:-1})) 0.000001" ;;
esac
"""


def leave_out_default_dmabuf(report):
    """That default depends on whether the host has a NIC. test_live_output.py has one."""
    del report["settings"]["gpu.dmabuf"]
    refusals = report["against"]["would_refuse"]
    refusals[:] = [one for one in refusals if one["rule"] != "gpu.dmabuf"]


class Policies(ReleaseTest):
    def test_each_has_the_same_settings_and_the_same_verdicts_on_the_log(self):
        for release in all_releases():
            for replay in sorted(release.glob("replays/*.json")):
                policy = release / f"policies/{replay.stem}.toml"
                with self.subTest(release=release.name, policy=policy.name):
                    released = with_changed_defaults(load(replay), policy)
                    current = json.loads(PROGRAMS.replay(policy, release / "audit.jsonl"))
                    if "gpu.dmabuf" not in keys_in(policy):
                        leave_out_default_dmabuf(released)
                        leave_out_default_dmabuf(current)
                    self.assert_keeps(facts.policy_reading, released, current)

    def test_the_stored_ones_set_every_key_of_their_release(self):
        for release in all_releases():
            shown = set(load(release / "replays/empty.json")["settings"])
            unshown = {"version", "mode", "accept", "audit.file", "audit.record"}
            for name in ("every-key", "every-key-respelt"):
                with self.subTest(release=release.name, policy=name):
                    self.assertLessEqual(shown | unshown,
                                         keys_in(release / f"policies/{name}.toml"))


class AuditLogs(ReleaseTest):
    def test_every_line_is_read_and_counted(self):
        for release in all_releases():
            with self.subTest(release=release.name):
                log = release / "audit.jsonl"
                records = [json.loads(line[line.index("{"):]) for line in load(log).splitlines()]
                read = json.loads(PROGRAMS.replay(release / "policies/empty.toml", log))["against"]
                self.assertEqual(read["unreadable_lines"], [])
                self.assertEqual(read["commands"], sum(one.get("count", 0) for one in records))
                self.assertEqual(read["lost"], sum(one.get("lost", 0) for one in records))


class BenchmarkResults(ReleaseTest):
    def gate(self, baseline, cases, slower):
        """Returns the run, and the folder of its results."""
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        for name, text in (("ib_write_bw", PERFTEST), ("ib_read_lat", PERFTEST),
                           ("confine", f'#!/bin/sh\nshift 2\nSLOWER={slower} exec "$@"\n')):
            (folder / name).write_text(text)
            (folder / name).chmod(0o755)
        return folder, PROGRAMS.run(
            "env", f"PATH={folder}:{PROGRAMS.environment['PATH']}", *benchmark_command(SOURCE),
            "--device=rxe0", "--rounds=2", "--rdmashim=confine", f"--baseline={baseline}",
            f"--out={folder}/out", *(f"--cases={case['name']}" for case in cases), "--", "-x", "1")

    def test_a_slower_run_is_caught_in_each_case_and_written_with_the_same_fields(self):
        for release in all_releases():
            with self.subTest(release=release.name):
                released = load(release / "benchmark.json")
                folder, run = self.gate(release / "benchmark.json", released["cases"], 10**6)
                self.assertEqual(run.returncode, 1, run.stdout + run.stderr)
                for case in released["cases"]:
                    figures = ".*".join(f"{figure:.3f}" for figure in case["ratio"])
                    self.assertRegex(run.stdout, f"{case['name']}.*{figures}")
                written, = folder.glob("out/*.json")
                self.assert_keeps(facts.benchmark_result, released, load(written))

    def test_a_run_at_native_speed_passes(self):
        for release in all_releases():
            with self.subTest(release=release.name):
                baseline = release / "benchmark.json"
                _, run = self.gate(baseline, load(baseline)["cases"][-1:], 1)
                self.assertEqual(run.returncode, 0, run.stdout + run.stderr)

    def test_another_file_as_the_baseline_still_exits_2(self):
        _, run = self.gate(all_releases()[0] / "topo.json", [], 1)
        self.assertEqual(run.returncode, 2, run.stdout + run.stderr)
        self.assertIn("topo.json", run.stderr)


unittest.main()
