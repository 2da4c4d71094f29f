#!/usr/bin/env python3
"""check_layout.py [ROOT]: checks that every include follows the table in cmake/folders.cmake."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

TABLE = "cmake/folders.cmake"
SHIM = "libshim"
NOT_PRODUCT = ("bench", "build", "examples", "tests", ".")


class Layout(NamedTuple):
    uses: dict[str, set[str]]
    allocation_free: set[str]  # paths without .h or .cc


def read_layout(root: Path) -> Layout:
    layout = Layout({}, set())
    for row in re.findall(r"^add_folder\(([^)]*)\)", (root / TABLE).read_text(), re.MULTILINE):
        head, _, shared = row.partition("ALLOCATION_FREE")
        folder, *words = head.split()
        layout.uses[folder] = set(words[1:])
        layout.allocation_free.update(f"{folder}/{name}" for name in shared.split())
    return layout


def fault_in(layout: Layout, file: PurePosixPath, header: PurePosixPath) -> str | None:
    def in_shim(path: PurePosixPath) -> bool:
        return str(path.parent) == SHIM or str(path.with_suffix("")) in layout.allocation_free

    folder, other = str(file.parent), str(header.parent)
    if in_shim(file) and not in_shim(header):
        return f"the shim has this file, and {header} is not ALLOCATION_FREE"
    if folder == SHIM or other == folder or header.parts[0] == "absl":
        return None
    return None if other in layout.uses[folder] else f"{folder}/ may not use {header}"


def faults(root: Path) -> Iterator[str]:
    layout = read_layout(root)
    tops = [top for top in root.iterdir() if not top.name.startswith(NOT_PRODUCT)]
    for path in sorted(path for top in tops for path in top.rglob("*.[ch]*")):
        file = PurePosixPath(path.relative_to(root))
        if file.suffix not in (".h", ".cc"):
            continue
        if str(file.parent) not in (*layout.uses, SHIM):
            yield f"{file}: its folder has no row"
            continue
        for number, line in enumerate(path.read_text().splitlines(), 1):
            include = re.match(r'\s*#\s*include\s*["<]([^">]+)([">])', line)
            if include and (include[2] == '"' or (root / include[1]).exists()):
                if fault := fault_in(layout, file, PurePosixPath(include[1])):
                    yield f"{file}:{number}: {fault}"


def main() -> int:
    found = list(faults(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent.parent))
    for fault in found:
        print(f"{fault}; move the code, or change {TABLE}")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
