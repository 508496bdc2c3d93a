"""The official client, which asks for base64, on the job `tiny`. Arguments: the URL and the answers."""

import json
import sys
from pathlib import Path

import openai

client = openai.OpenAI(base_url=sys.argv[1] + "/v1", api_key="unused")
expected = json.loads(Path(sys.argv[2]).read_text())
reply = client.embeddings.create(model="tiny", input=expected["texts"][:3], dimensions=384)
assert [item.index for item in reply.data] == [0, 1, 2]
assert reply.usage.total_tokens > 10
for item, vector in zip(reply.data, expected["vectors"], strict=False):
    assert max(abs(ours - theirs) for ours, theirs in zip(item.embedding, vector, strict=True)) < 1e-3

try:
    client.embeddings.create(model="tiny", input="word " * 300)
    sys.exit("a text that is too long was cut")
except openai.BadRequestError as error:
    assert error.code == "context_length_exceeded"
