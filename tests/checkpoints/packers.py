"""The real packers.

Their packages start up for a GPU and for other versions of `transformers`, so only parts run.
They lie in a folder of their own, or `peft` would try to use them.
"""

import ast
import importlib
import sys
import types
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

import numpy
import torch
import transformers

FOLDER = Path(sys.prefix, "packers")


def module(name: str, bare: list[str]) -> Any:
    """Imports a module without running the `__init__.py` of the `bare` packages."""
    sys.path.append(str(FOLDER))
    for package in bare:
        stand_in = sys.modules.setdefault(package, types.ModuleType(package))
        stand_in.__path__ = [str(FOLDER.joinpath(*package.split(".")))]
    try:
        return importlib.import_module(name)
    finally:
        sys.path.pop()


def gptq_function(file: str, name: str) -> Any:
    """One function of GPTQModel, as its source has it."""
    tree = ast.parse((FOLDER / "gptqmodel" / file).read_text())
    found = next(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name == name)
    names = {
        **{"t": torch, "torch": torch, "nn": torch.nn, "np": numpy, "transformers": transformers},
        **{
            "math": importlib.import_module("math"),
            "_ConvNd": torch.nn.Conv1d,
            "BaseQuantLinear": torch.nn.Module,
        },
        **{"THREADPOOLCTL": MagicMock(), "log": MagicMock(), "QuantizeConfig": None},
    }
    exec(compile(ast.Module([found], []), file, "exec"), names)
    return names[name]
