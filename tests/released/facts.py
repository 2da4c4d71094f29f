"""Turns what rdmashim writes into sets of facts that a program may rely on.

A later build may add facts, and must lose none. Wording that is meant for people is no fact.
"""

import json
import re
from collections import defaultdict

PROSE = ("notes", "reason", "remedy", "text", "warnings", "what")


def lost(read, released, current):
    """The facts that `read` finds in the released output and not in the current one."""
    expected = read(released)
    if not expected:
        raise ValueError(f"the released output has no {read.__name__}")
    return sorted(expected - read(current))


def fields(document):
    """Each field with all its types, so that one which gains a type counts as lost."""
    types = defaultdict(set)

    def visit(path, value):
        types[path].add(type(value).__name__)
        if isinstance(value, dict):
            for key, item in value.items():
                visit(f"{path}/{key}", item)
        elif isinstance(value, list):
            for item in value:
                visit(f"{path}[]", item)

    visit("", document)
    return {f"{path} is {' or '.join(sorted(names))}" for path, names in types.items()}


def values(value, path=""):
    """Each value. An object may gain keys, but a list that grows has another meaning."""
    if isinstance(value, dict):
        return {fact for key, item in value.items() if key not in PROSE
                for fact in values(item, f"{path}/{key}")}
    if isinstance(value, list):
        return {f"{path} has {len(value)} items"}.union(
            *(values(item, f"{path}[{index}]") for index, item in enumerate(value)))
    return {f"{path} = {json.dumps(value)}"}


def pick(document, *keys):
    return {key: document[key] for key in keys if key in document}


def policy_reading(report):
    """Of `check --json`, what does not depend on the host."""
    # Only the notes show that these were read.
    accepted = re.findall(r"\b(hidden_nodes|netlink_view)\b", " ".join(report.get("notes", [])))
    reading = pick(report, "version", "policy", "mode", "settings", "against")
    return values(reading) | fields(reading) | {f"accepts {word}" for word in accepted}


def check_report(report):
    states = {node.get("path"): node.get("state") for node in report.get("nodes", [])}
    return fields(report) | policy_reading(report) | values(states)


def doctor_report(report):
    states = {check.get("name"): check.get("state") for check in report.get("checks", [])}
    return fields(report) | values(pick(report, "version")) | values(states)


def topo_report(report):
    return fields(report) | values(report)


def status_report(report):
    steady = [pick(sandbox, "uid", "program", "policy_file", "policy", "mode", "devices", "gpus",
                   "rdma_processes", "limits", "audit_records_lost")
              for sandbox in report.get("sandboxes", [])]
    return fields(report) | values(pick(report, "version")) | values(steady)


def benchmark_result(result):
    return fields(result) | values(pick(result, "version", "clock"))


def audit_records(log):
    """For each kind of record: its prefix, its fields, and what it needed."""
    found = set()
    for line in log.splitlines():
        prefix, brace, rest = line.partition("{")
        record = json.loads(brace + rest)
        kind = re.sub(r"\[\d+\]", "[PID]", prefix) + json.dumps(
            pick(record, "version", "rank", "device", "command", "verdict", "rule", "errno"))
        found |= {f"{kind} {field}" for field in fields(record)}
        found.add(f"{kind} has a time like {re.sub(r'[0-9]', '0', str(record.get('time')))}")
        for need in record.get("needs", []):
            found |= values(need, f"{kind} needs {need.get('key')} {need.get('value')}")
    return found


def metrics(text):
    """Each metric's type, and each sample's labels, with their values unless these are random."""
    found = {f"{name} is a {kind}" for name, kind in re.findall(r"(?m)^# TYPE (\w+) (\w+)$", text)}
    for name, labels in re.findall(r"(?m)^(\w+)(?:\{(.*)\})? \d+$", text):
        found.add(f"{name} has a sample")
        for label, value in re.findall(r'(\w+)="([^"]*)"', labels):
            found.add(f"{name} has {label}" + ("" if label == "sandbox" else f"={value}"))
    return found


def flags(helps):
    """From the help text of each command and subcommand."""
    found = set(helps)
    for command, text in helps.items():
        for names in re.findall(r"(?m)^ {1,10}(-[\w-]+(?:, *-[\w-]+)*)", text):
            found |= {f"{command} {name.strip()}" for name in names.split(",")}
    return found


def lines(text):
    return set(text.splitlines())


# How to read each output of live_jobs.observe.
LIVE_OUTPUTS = {"audit.jsonl": audit_records, "check.json": check_report,
                "doctor.json": doctor_report, "environment.txt": lines, "metrics.txt": metrics,
                "process-names.txt": lines, "status.json": status_report}
