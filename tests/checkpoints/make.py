"""Makes tiny checkpoints of every family and form with the real libraries, and the right answers for them.

python tests/checkpoints/make.py FOLDER [GROUP...]

FOLDER/GROUP/CASE gets `model/`, `_spec.yaml` and `expected.json`.
scripts/test runs this when a script here changes.
"""

import importlib
import logging
import shutil
import sys
import warnings
from pathlib import Path

import torch
import transformers

GROUPS = [
    "families",
    "keys",
    "files",
    "quantized",
    "ammo",
    "adapters",
    "embeddings",
    "long",
    "ready",
    "templates",
    "chats",
    "numerals",
    "folders",
    "forms",
    "generation",
    "decoding",
    "wide",
]

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    for group in sys.argv[2:] or GROUPS:
        torch.manual_seed(0)
        shutil.rmtree(Path(sys.argv[1], group), ignore_errors=True)
        importlib.import_module(group).make(Path(sys.argv[1], group))
