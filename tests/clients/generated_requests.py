"""schemathesis on every route of schemas/openapi.json. Arguments: the project's folder, URL, phases."""

import os
import sys
import tempfile

import schemathesis
from schemathesis.cli import schemathesis as command

CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_schema_conformance",
    "negative_data_rejection",
    "unsupported_method",
]


@schemathesis.hook
def map_case(context, case):
    """Or no request would get past an unknown name."""
    if isinstance(case.body, dict) and isinstance(case.body.get("model"), str):
        case.body["model"] = "tiny"
    for key, value in (case.path_parameters or {}).items():
        if len(str(value)) % 2:
            case.path_parameters[key] = "tiny"
    return case


root, url, phases = sys.argv[1:]
options = (
    f"--phases {phases} --checks {','.join(CHECKS)} --seed 1 -n 25 --suppress-health-check all --no-color"
)
sys.stdout = sys.stderr
with tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    command(["run", f"{root}/schemas/openapi.json", "--url", url, *options.split()])
