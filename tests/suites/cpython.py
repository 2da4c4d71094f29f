"""cpython.py SHIM: runs parts of CPython's own test suite with and without it, and compares."""

import functools
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

from failure_rates import regressions

SUITES = ["test_os", "test_posix", "test_subprocess", "test_shutil", "test_signal"]
# These meet a limit that docs/security.md states: root cannot set trusted.* attributes.
LIMITS = {f"test.test_shutil.TestCopy.test_{name}"
          for name in ("copy2_xattr", "copyxattr", "copyxattr_symlinks")}


def passes(suite, confined, *options):
    """Whether each test passed. One that is skipped has not."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        policy, report = f"{folder}/policy.toml", f"{folder}/report.xml"
        with open(policy, "w") as file:
            file.write("accept = ['hidden_nodes', 'nvidia_driver']")
        shim = {"LD_PRELOAD": sys.argv[1], "RDMASHIM_POLICY": policy} if confined else {}
        subprocess.run(["/usr/bin/python3", "-m", "test", "--junit-xml", report, *options, suite],
                       cwd=folder, env={"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8", **shim},
                       stdin=subprocess.DEVNULL, capture_output=True, start_new_session=True)
        return {case.get("name"): not any(part.tag in ("failure", "error", "skipped")
                                          for part in case)
                for case in ElementTree.parse(report).iter("testcase")}


def count_failures(suite, name, confined, times):
    return sum(not passes(suite, confined, "--match", name).get(name) for _ in range(times))


def compare(suite):
    native = {name: passed for name, passed in passes(suite, False).items() if name not in LIMITS}
    lost = regressions(native, passes(suite, True), functools.partial(count_failures, suite))
    print(f"{suite}: {sum(native.values())} of {len(native)} pass natively; worse confined: {lost}")
    return sum(native.values()) > 30 and not lost


with ThreadPoolExecutor(len(SUITES)) as pool:
    sys.exit(0 if all(list(pool.map(compare, SUITES))) else 1)
