"""Under each release's stored policies, this build writes all that the release wrote.

It runs as root in the guest. The argument is the folder of the built programs.
"""

import contextlib
import shutil
import sys
import tempfile
import unittest

import facts
import live_jobs
from programs import Programs
from releases import ReleaseTest, all_releases, load, parse, with_changed_defaults

PROGRAMS = Programs(sys.argv.pop(1))


class LiveOutput(ReleaseTest):
    def assert_scripts_end_the_same_way(self, stored):
        with self.subTest(stored.name):
            released = load(stored)
            self.assert_keeps(facts.values, released, PROGRAMS.outcomes(released, "."))

    def compare_with(self, release):
        shutil.copytree(release / "policies", "policies")
        shutil.copy(release / "audit.jsonl", ".")
        live_jobs.prepare()
        with live_jobs.stand_ins():
            current = live_jobs.observe(PROGRAMS)
            self.assert_scripts_end_the_same_way(release / "scripts/stand-in.json")
        self.assert_scripts_end_the_same_way(release / "scripts/guest.json")
        live_jobs.await_brokers()
        for name, read in facts.LIVE_OUTPUTS.items():
            with self.subTest(name):
                released = load(release / name)
                if name == "check.json":
                    released = with_changed_defaults(released, release / "policies/no-writes.toml")
                if name == "audit.jsonl":  # CHANGELOG.md has this too
                    released = released.replace('"rdma.devx","value":"true","probe"',
                                                '"rdma.devx","value":"vetted","probe"')
                self.assert_keeps(read, released, parse(name, current[name]))

    def test_reports_logs_metrics_names_and_exit_statuses(self):
        for release in all_releases():
            with (self.subTest(release=release.name), tempfile.TemporaryDirectory() as folder,
                  contextlib.chdir(folder)):
                self.compare_with(release)


unittest.main()
