"""Makes tiny checkpoints of every family and form with the real libraries, and the right answers for them.

python tests/checkpoints/make.py FOLDER [GROUP...] [--cache FOLDER]

FOLDER/GROUP/CASE gets `model/`, `_spec.yaml` and `expected.json`. A group is a script here with a function
`make`. scripts/test runs this when a script changes, and a cache keeps the groups that do not use it.
"""

import argparse
import hashlib
import importlib
import logging
import os
import re
import shutil
import tempfile
import warnings
from pathlib import Path

HERE = Path(__file__).parent


def all_groups() -> list[str]:
    scripts = sorted(HERE.glob("*.py"))
    return [script.stem for script in scripts if re.search(r"^def make\(", script.read_text(), re.MULTILINE)]


def add_with_imports(script: Path, found: set[Path]) -> None:
    """Adds a script of this folder, and all of this folder that it imports."""
    if script in found or not script.exists():
        return
    found.add(script)
    for module in re.findall(r"^\s*(?:from|import) (\w+)", script.read_text(), re.MULTILINE):
        add_with_imports(HERE / f"{module}.py", found)


def digest(group: str) -> str:
    # The tokenizers are trained on the gate's texts.
    inputs = set((HERE.parents[1] / "engine/gate/text").iterdir())
    add_with_imports(HERE / f"{group}.py", inputs)
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(inputs))).hexdigest()[:16]


def make_group(group: str, folder: Path) -> None:
    # These take seconds to import, which a run that finds every group in the cache need not spend.
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    importlib.import_module(group).make(folder)


def link_from_cache(group: str, folder: Path, cache: Path) -> None:
    cached = cache / f"{group}-{digest(group)}"
    if not cached.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as aside:
            make_group(group, Path(aside, group))
            Path(aside, group).rename(cached)
    shutil.copytree(cached, folder, copy_function=os.link)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("groups", nargs="*")
    parser.add_argument("--cache", type=Path)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for group in arguments.groups or all_groups():
        folder = arguments.folder / group
        shutil.rmtree(folder, ignore_errors=True)
        if arguments.cache:
            link_from_cache(group, folder, arguments.cache)
        else:
            make_group(group, folder)


if __name__ == "__main__":
    main()
