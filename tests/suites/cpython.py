"""Runs parts of CPython's own test suite with and without the shim, and compares each result."""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

SUITES = ["test_os", "test_posix", "test_subprocess", "test_shutil", "test_signal"]

# These meet a limit that docs/security.md states: root cannot set trusted.* attributes.
LIMITS = {f"test.test_shutil.TestCopy.test_{name}"
          for name in ("copy2_xattr", "copyxattr", "copyxattr_symlinks")}


def results(suite, shim):
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        policy, report = f"{folder}/policy.toml", f"{folder}/report.xml"
        with open(policy, "w") as file:
            file.write("accept = ['hidden_nodes', 'nvidia_driver']")
        confined = {"LD_PRELOAD": shim, "RDMASHIM_POLICY": policy} if shim else {}
        subprocess.run(["/usr/bin/python3", "-m", "test", "--junit-xml", report, suite], cwd=folder,
                       env={"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8", **confined},
                       stdin=subprocess.DEVNULL, capture_output=True, start_new_session=True)
        return {case.get("name"): [(part.tag, part.text) for part in case
                                   if part.tag in ("failure", "error", "skipped")]
                for case in ElementTree.parse(report).iter("testcase")}


def compare(suite):
    native, confined = results(suite, None), results(suite, sys.argv[1])
    passed = [name for name in native if not native[name]]
    if any(confined.get(name) != [] and name not in LIMITS for name in passed):
        # A few depend on timing, so a difference counts only if it comes twice.
        confined.update({name: [] for name, how in results(suite, sys.argv[1]).items() if not how})
    lost = [name for name in passed if confined.get(name) != [] and name not in LIMITS]
    print(f"{suite}: {len(passed)} of {len(native)} pass natively, and of those "
          f"{sum(confined.get(name) == [] for name in passed)} confined")
    for name in lost:
        print(f"  {name}: {confined.get(name)}")
    return len(passed) > 30 and not lost


with ThreadPoolExecutor(len(SUITES)) as pool:
    sys.exit(0 if all(list(pool.map(compare, SUITES))) else 1)
