"""schemas/job.schema.json, as an editor applies it. Argument: the project's folder."""

import json
import sys
from pathlib import Path

import yaml
from jsonschema import Draft7Validator

root = Path(sys.argv[1])
schema = json.loads((root / "schemas/job.schema.json").read_text())
Draft7Validator.check_schema(schema)
validator = Draft7Validator(schema)

files = [*root.glob("examples/**/*.yaml"), *root.glob("jobs/*.yaml")]
assert len(files) > 1
for file in files:
    for spec in yaml.safe_load_all(file.read_text()):
        validator.validate(spec)

assert not validator.is_valid({"name": "no-model"})
for wrong in [
    {"quantisation": "int4"},
    {"quantization": "int7"},
    {"target": {"batch_size": 0}},
    {"serve": {"defaults": {"top_p": 2}}},
]:
    assert not validator.is_valid({"model": "owner/name", **wrong}), wrong
