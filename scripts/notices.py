"""Prints the licences of the code in the release archive, from `cargo metadata` on standard input."""

import json
import sys
from collections import defaultdict
from pathlib import Path

NAMES = ("LICENSE", "LICENCE", "COPYING", "COPYRIGHT", "NOTICE", "UNLICENSE")
OPENMP = """lib/libgomp.so.1 is GCC's OpenMP library, unchanged, under the GPL, version 3,
with the GCC Runtime Library Exception. Its source and licence are at https://gcc.gnu.org/."""


def licences(folder: Path) -> list[str]:
    """Those of a package, and of the C code that it carries."""
    files = [path for path in folder.rglob("*") if path.name.upper().startswith(NAMES) and path.is_file()]
    return [path.read_text(errors="replace").strip() for path in sorted(files)]


def main() -> None:
    users: defaultdict[str, list[str]] = defaultdict(list)
    for package in json.load(sys.stdin)["packages"]:
        if package["source"]:
            named = f"{package['license']}; see {package['repository']}"
            for text in licences(Path(package["manifest_path"]).parent) or [named]:
                users[text].append(f"{package['name']} {package['version']}")
    print(OPENMP)
    for text, packages in users.items():
        print(f"\n{'=' * 80}\n{', '.join(packages)}\n\n{text}")


if __name__ == "__main__":
    main()
