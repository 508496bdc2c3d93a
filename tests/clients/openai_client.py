"""The official client against a daemon that serves the parrot. Arguments: URL KEY."""

import asyncio
import sys

import openai

url, key = sys.argv[1:]
settings = {"base_url": f"{url}/v1", "api_key": key, "max_retries": 0, "_strict_response_validation": True}
client = openai.OpenAI(**settings)
hello = [{"role": "user", "content": "Hello"}]

assert [model.id for model in client.models.list()] == ["acme/tiny", "tiny"]
assert client.models.retrieve("acme/tiny").id == "acme/tiny"

reply = client.chat.completions.create(model="acme/tiny", messages=hello, temperature=0.5, top_p=0.9, seed=1)
assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("HI!", "stop")
assert reply.model == "acme/tiny" and reply.usage.completion_tokens == 4

parts = {"role": "user", "content": [{"type": "text", "text": "Again"}]}
for earlier in (reply.choices[0].message, reply.choices[0].message.model_dump()):
    again = client.chat.completions.create(
        model="tiny", messages=[*hello, earlier, parts], max_completion_tokens=2
    )
    assert (again.choices[0].message.content, again.choices[0].finish_reason) == ("HI", "length")

options = {"include_usage": True}
*chunks, last = client.chat.completions.create(
    model="tiny", messages=hello, stream=True, stream_options=options
)
assert [chunk.choices[0].delta.content for chunk in chunks] == ["", "H", "I", "!", None]
assert last.choices == [] and last.usage.total_tokens == reply.usage.total_tokens

with client.chat.completions.stream(model="tiny", messages=hello) as stream:
    assert stream.get_final_completion().choices[0].message.content == "HI!"

plain = client.completions.create(model="tiny", prompt="1", stop=["D"], extra_body={"top_k": 1})
assert plain.choices[0].text == "EN"

# The client's own type has no null for a chunk's `finish_reason`, which OpenAI sends too.
lenient = openai.OpenAI(base_url=f"{url}/v1", api_key=key)
chunks = lenient.completions.create(model="tiny", prompt="3", stream=True)
assert [chunk.choices[0].text for chunk in chunks] == ["🙂", ""]


async def together():
    async with openai.AsyncOpenAI(**settings) as both:
        asked = [both.chat.completions.create(model="tiny", messages=hello) for _ in range(10)]
        return [reply.choices[0].message.content for reply in await asyncio.gather(*asked)]


assert asyncio.run(together()) == ["HI!"] * 10

for kind, code, asker, fields in [
    (openai.NotFoundError, "model_not_found", client, {"model": "other"}),
    (openai.BadRequestError, "unsupported_value", client, {"best_of": 2}),
    (openai.BadRequestError, "context_length_exceeded", client, {"prompt": "z" * 5000}),
    (openai.AuthenticationError, "invalid_api_key", client.with_options(api_key="wrong"), {}),
]:
    try:
        asker.completions.create(**{"model": "tiny", "prompt": "1", **fields})
    except kind as error:
        assert error.code == code, error
    else:
        raise AssertionError(f"{fields} was accepted")
