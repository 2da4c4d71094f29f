"""Each comparison fails when a release's real output loses something, and not when it gains."""

import copy
import json
import re
import unittest

import facts
from releases import ReleaseTest, all_releases, load, parse

RELEASE = all_releases()[0]
REPORTS = {"benchmark.json": facts.benchmark_result, "check.json": facts.check_report,
           "doctor.json": facts.doctor_report, "replays/no-writes.json": facts.policy_reading,
           "status.json": facts.status_report, "topo.json": facts.topo_report}


def places(value, route=()):
    """Yields the route to each field, which is the same in all items of a list, and its owner."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield (*route, key), value
            yield from places(item, (*route, key))
    elif isinstance(value, list):
        for item in value:
            yield from places(item, route)


def edits(document, edit):
    """Yields a copy for each field, in which `edit` has had that field wherever it is."""
    text = json.dumps(document)
    for route in sorted({route for route, _ in places(document)}):
        changed = json.loads(text)
        for owner in [owner for found, owner in places(changed) if found == route]:
            edit(owner, route[-1])
        yield route, changed


def retype(owner, key):
    owner[key] = 0.5 if isinstance(owner[key], str) else str(owner[key])


def with_new_fields(document):
    changed = copy.deepcopy(document)
    for _, owner in list(places(changed)):
        owner["new"] = 1
    return changed


def compared_part(name):
    document = load(RELEASE / name)
    if name.startswith("replays/"):
        # These depend on the host. check.json has them.
        del document["nodes"], document["notes"]
    return document


def noticed(read, released, changed):
    try:
        return bool(facts.lost(read, released, changed))
    except (AttributeError, TypeError):  # text where an object was, which fails a test too
        return True


class Fields(ReleaseTest):
    def test_one_that_leaves_a_report_or_changes_its_type_is_lost(self):
        for name, read in REPORTS.items():
            released = compared_part(name)
            for edit in (dict.pop, retype):
                for route, changed in edits(released, edit):
                    self.assertTrue(noticed(read, released, changed), (name, route, edit))

    def test_one_that_leaves_an_audit_record_or_changes_its_type_is_lost(self):
        seen = set()
        for line in load(RELEASE / "audit.jsonl").splitlines():
            start = line.index("{")
            for edit in (dict.pop, retype):
                for route, changed in edits(json.loads(line[start:]), edit):
                    if (route, edit) not in seen:
                        seen.add((route, edit))
                        self.assertTrue(noticed(facts.audit_records, line,
                                                line[:start] + json.dumps(changed)), route)
        self.assertIn((("needs", "uuid"), retype), seen)

    def test_a_new_one_is_no_loss(self):
        for name, read in REPORTS.items():
            released = load(RELEASE / name)
            self.assert_keeps(read, released, with_new_fields(released))
        log = load(RELEASE / "audit.jsonl")
        self.assert_keeps(facts.audit_records, log, log.replace('"version"', '"new":1,"version"'))


class Text(ReleaseTest):
    def edited(self, name, pattern, replacement):
        """The stored output, and that with the pattern replaced."""
        text, count = re.subn(pattern, replacement, (RELEASE / name).read_text())
        self.assertGreater(count, 0, pattern)
        return load(RELEASE / name), parse(name, text)

    def test_a_changed_value_or_name_is_lost(self):
        replay = (facts.policy_reading, "replays/every-key-respelt.json")
        for read, name, pattern, replacement in (
                (*replay, "64000000000", "68719476736"),
                (*replay, r'\["rc"\]', '["rc","ud"]'),
                (*replay, '"mode":"audit"', '"mode":"enforce"'),
                (*replay, r'"unreadable_lines":\[\]', '"unreadable_lines":[3]'),
                (*replay, '"commands":', '"commands":1'),
                (*replay, '"count":', '"count":1'),
                (facts.policy_reading, "replays/every-key.json", "netlink_view", ""),
                (facts.check_report, "check.json", "passed through", "passed_through"),
                (facts.doctor_report, "doctor.json", '"memlock"', '"locked_memory"'),
                (facts.topo_report, "topo.json", '"PXB"', '"PHB"'),
                (facts.status_report, "status.json", '"version":1,"sandboxes"',
                 '"version":2,"sandboxes"'),
                (facts.audit_records, "audit.jsonl", "would_refuse", "audited"),
                (facts.audit_records, "audit.jsonl", "lid:7", "7"),
                (facts.audit_records, "audit.jsonl", "<85>", "<13>"),
                (facts.audit_records, "audit.jsonl", '"rank":4,', ""),
                (facts.audit_records, "audit.jsonl", r'\.\d+Z"', 'Z"'),
                (facts.metrics, "metrics.txt", "rdmashim_used", "rdmashim_use"),
                (facts.metrics, "metrics.txt", "(?m)^rdmashim_processes.*", ""),
                (facts.metrics, "metrics.txt", "counter", "gauge"),
                (facts.metrics, "metrics.txt", "uid=", "user="),
                (facts.metrics, "metrics.txt", '"qps"', '"qp"'),
                (facts.flags, "help.json", "rdmashim doctor", "rdmashim examine"),
                (facts.flags, "help.json", "--sysfs-root", "--capture"),
                (facts.flags, "help.json", "-o,", ""),
                (facts.flags, "help.json", "--baseline", "--earlier"),
                (facts.values, "scripts/host.json", '"status": 125', '"status": 2'),
                (facts.values, "scripts/guest.json", "/rxe1", "/rxe0"),
                (facts.lines, "environment.txt", "UCX_MODULES=.cma", "UCX_MODULES="),
                (facts.lines, "process-names.txt", "minder", "watcher"),
                (facts.lines, "installed-paths.txt", "bin/rdmashim-runtime", "sbin/runtime"),
                (facts.lines, "installed-paths.txt", "bin/rdmashim is executable", "")):
            with self.subTest(name, pattern=pattern), self.assertRaisesRegex(
                    AssertionError, "this build does not"):
                self.assert_keeps(read, *self.edited(name, pattern, replacement))

    def test_an_addition_or_new_wording_is_no_loss(self):
        for read, name, pattern, replacement in (
                (facts.metrics, "metrics.txt", "uid=", 'host="h",uid='),
                (facts.metrics, "metrics.txt", r"\Z", "# TYPE new gauge\nnew 1\n"),
                (facts.flags, "help.json", "  --json", r"  --yaml\\n  -j,--json"),
                (facts.lines, "installed-paths.txt", r"\Z", "bin/new\n"),
                (facts.doctor_report, "doctor.json", r'"checks":\[',
                 '"checks":[{"name":"new","state":"ok","text":"","remedy":""},'),
                (facts.policy_reading, "replays/audited-job.json", "to allow this", "or"),
                (facts.audit_records, "audit.jsonl", "to allow this", "or")):
            with self.subTest(name, pattern=pattern):
                self.assert_keeps(read, *self.edited(name, pattern, replacement))

    def test_an_empty_recording_is_an_error(self):
        with self.assertRaises(ValueError):
            facts.lost(facts.metrics, "", "")


unittest.main()
