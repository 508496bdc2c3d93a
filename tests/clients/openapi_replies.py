"""Every route's reply against schemas/openapi.json. Arguments: the project's folder, URL."""

import json
import sys
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from jsonschema import Draft202012Validator

root, url = sys.argv[1:]
document = json.loads(Path(root, "schemas/openapi.json").read_text())
chat = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}]}
bodies = {
    "/v1/chat/completions": {**chat, "top_k": 1},
    "/v1/completions": {"model": "tiny", "prompt": "1", "stop": "D"},
    "/v1/embeddings": {"model": "tiny", "input": ["1"]},
    "/v1/rerank": {"model": "tiny", "query": "1", "documents": ["2", {"text": "3"}], "top_n": 1},
    "/v2/rerank": {"model": "tiny", "query": "1", "documents": ["2", {"text": "3"}], "top_n": 1},
    "/v1/messages": {**chat, "max_tokens": 9},
    "/v1/messages/count_tokens": chat,
    "/v1/responses": {"model": "tiny", "input": "Hi"},
    "/api/chat": {**chat, "stream": False},
    "/api/generate": {"model": "tiny", "prompt": "Hi", "stream": False, "options": None},
    "/api/embed": {"model": "tiny", "input": "1"},
    "/api/embeddings": {"model": "tiny", "prompt": "1"},
    "/api/show": {"model": "tiny"},
    "/tokenize": {"model": "tiny", "prompt": "1"},
    "/api/v1/gc": {"dry_run": True, "older_than": "1d"},
}


def validate(value, described):
    schema = described["content"]["application/json"]["schema"]
    Draft202012Validator({**schema, "components": document["components"]}).validate(value)


# There is nothing for these to act on, the model gives no vectors or scores, and webhooks are off.
refused = {"cancel": 409, "rollback": 409, "confirm": 409, "embed": 400, "embeddings": 400, "rerank": 400}
response_id = None
assert set(bodies) < set(document["paths"])
for path, methods in document["paths"].items():
    for method, operation in methods.items():
        body = bodies.get(path)
        if body:
            validate(body, operation["requestBody"])
        address = url + path.format(name="tiny", model="tiny", id=response_id)
        request = Request(address, body and json.dumps(body).encode(), method=method.upper())
        try:
            reply, described = build_opener(ProxyHandler({})).open(request), operation["responses"]["200"]
        except HTTPError as error:
            expected = 404 if path.startswith("/hooks/") else refused.get(path.rsplit("/", 1)[1], 200)
            assert error.code == expected, (path, error)
            reply, described = error, operation["responses"]["default"]
        if "application/json" in described["content"]:
            value = json.load(reply)
            validate(value, described)
            if path == "/v1/responses":
                response_id = value["id"]
        else:
            assert reply.headers["content-type"].startswith(*described["content"]), path
