"""Gives an export's commands to optimum-neuron's own parsers, and prints what they make of them.

python neuron_parser.py EXPORT

The package starts up only beside AWS's SDK, so just its parsers run.
"""

import argparse
import ast
import json
import sys
from pathlib import Path
from unittest.mock import MagicMock

PACKAGE = Path(sys.prefix, "readers", "optimum")


def parser(file, function):
    tree = ast.parse((PACKAGE / file).read_text())
    found = next(
        node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name == function
    )
    found.decorator_list = []
    instances = ast.parse((PACKAGE / "neuron/utils/instance.py").read_text()).body
    known = [node for node in instances if isinstance(node, ast.Assign) and "SUPPORTED" in ast.unparse(node)]
    names = {**vars(argparse), "Path": Path, "TasksManager": MagicMock(), "get_neuron_major": lambda: -1}
    exec(compile(ast.Module([*known, found], []), file, "exec"), names)
    made = argparse.ArgumentParser(allow_abbrev=False)
    names[function](made)
    return made


commands = json.loads(Path(sys.argv[1], "launch.json").read_text())
assert commands["build"][:3] == ["python3", "-m", "optimum.exporters.neuron"]
assert commands["launch"][:3] == ["optimum-cli", "neuron", "serve"]
parsed = [
    parser("commands/export/neuronx.py", "parse_args_neuronx").parse_args(commands["build"][3:]),
    parser("commands/neuron/serve.py", "parse_args").parse_args(
        [*commands["launch"][3:], "--port", "1", "--served-model-name", "a"]
    ),
]
print(json.dumps(list(map(vars, parsed)), default=str))
