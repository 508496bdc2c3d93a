"""Every route's reply against schemas/openapi.json. Arguments: the project's folder, URL."""

import json
import sys
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from jsonschema import Draft202012Validator

root, url = sys.argv[1:]
document = json.loads(Path(root, "schemas/openapi.json").read_text())
bodies = {
    "/v1/chat/completions": {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "top_k": 1},
    "/v1/completions": {"model": "tiny", "prompt": "1", "stop": "D"},
    "/tokenize": {"model": "tiny", "prompt": "1"},
}


def validate(value, described):
    schema = described["content"]["application/json"]["schema"]
    Draft202012Validator({**schema, "components": document["components"]}).validate(value)


assert set(bodies) < set(document["paths"])
for path, methods in document["paths"].items():
    for method, operation in methods.items():
        body = bodies.get(path)
        if body:
            validate(body, operation["requestBody"])
        address = url + path.format(name="tiny", model="tiny")
        request = Request(address, body and json.dumps(body).encode(), method=method.upper())
        try:
            validate(json.load(build_opener(ProxyHandler({})).open(request)), operation["responses"]["200"])
        except HTTPError as error:
            # The rebuild just before it may be over.
            assert path.endswith("/cancel") and error.code == 409, (path, error)
            validate(json.load(error), operation["responses"]["default"])
