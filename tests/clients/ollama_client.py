"""Ollama's library, against the parrot of responses_client.py and the embedding model `vectors`.

Arguments: URL KEY.
"""

import math
import sys

import ollama

url, key = sys.argv[1:]
client = ollama.Client(host=url, headers={"Authorization": f"Bearer {key}"})
hello = {"role": "user", "content": "Hello"}


def rain(city: str) -> str:
    """Tells whether it rains."""
    return "no"


reply = client.chat("tiny:latest", [hello], tools=[rain], keep_alive="5m", options={"num_ctx": 8192})
[call] = reply.message.tool_calls
assert (reply.message.thinking, reply.message.content, reply.done_reason) == ("Wet?", "Looking", "stop")
assert (call.function.name, call.function.arguments, reply.eval_count) == ("rain", {"city": "Oslo"}, 10)
chunks = list(client.chat("tiny", [hello], tools=[rain], stream=True))
assert [chunk.done for chunk in chunks] == [False, False, False, True]
assert (chunks[1].message.content, chunks[2].message.tool_calls) == ("Looking", [call])
result = {"role": "tool", "tool_name": "rain", "content": "no"}
assert client.chat("tiny", [hello, reply.message, result], tools=[rain]).message.content == "END."

brief = client.chat("tiny", [hello], think=False, options={"num_predict": 3})
assert (brief.message.thinking, brief.message.content, brief.done_reason) == (None, "Looking", "length")
assert client.chat("tiny", [hello], format={"const": 7}).message.content == "7"
assert client.chat("tiny", []).done_reason == "load"

assert "".join(chunk.response for chunk in client.generate("tiny", "1", raw=True, stream=True)) == "END."
stop = {"stop": ["<tool_call>"]}
first = client.generate("tiny", "Hello", system="Be brief", options=stop)
second = client.generate("tiny", "Again", context=first.context, options=stop)
history = [{"role": "system", "content": "Be brief"}, hello, {"role": "assistant", "content": first.response}]
whole = client.chat("tiny", [*history, {"role": "user", "content": "Again"}], options=stop)
assert (first.response, second.prompt_eval_count) == ("Looking", whole.prompt_eval_count)

listed = client.list().models
assert [(one.model, one.details.quantization_level) for one in listed] == [
    ("tiny", "Q8_0"),
    ("vectors", "Q8_0"),
]
assert [one.model for one in client.ps().models] == ["tiny", "vectors"]
assert client.show("tiny").capabilities == ["completion", "tools", "thinking"]
assert client.show("vectors").capabilities == ["embedding"]

short, _ = client.embed("vectors", ["The town", "The town " * 2000]).embeddings
assert abs(math.hypot(*short) - 1) < 1e-5
older = client.embeddings("vectors", "The town").embedding
assert math.dist(short, [value / math.hypot(*older) for value in older]) < 1e-2

for status, words, ask in [
    (404, "no model `other`", lambda: client.chat("other", [hello])),
    (404, "specs decide", lambda: client.pull("other")),
    (400, "the limit is", lambda: client.embed("vectors", "The town " * 2000, truncate=False)),
    (400, "text only", lambda: client.chat("tiny", [{**hello, "images": [b"picture"]}])),
    (400, "not from a reply", lambda: client.generate("tiny", "Hello", context=[1, 300])),
    (401, "API key", lambda: ollama.Client(host=url).list()),
]:
    try:
        ask()
    except ollama.ResponseError as error:
        assert error.status_code == status and words in error.error, error
    else:
        raise AssertionError(f"no error that says: {words}")
