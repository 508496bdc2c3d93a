"""Both official clients against a parrot that reasons, speaks and calls a tool. Arguments: URL KEY."""

import json
import sys
from typing import Literal

import anthropic
import openai
import pydantic

url, key = sys.argv[1:]
hello = [{"role": "user", "content": "Hello"}]
schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


class Sky(pydantic.BaseModel):
    sky: Literal["grey"]


client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, _strict_response_validation=True)
tools = [{"type": "function", "function": {"name": "rain", "parameters": schema}}]
asked = {"model": "tiny", "messages": hello, "tools": tools}
with client.chat.completions.stream(**asked) as stream:
    parts = [event.arguments_delta for event in stream if event.type == "tool_calls.function.arguments.delta"]
    assert parts == ["", '{"city": ', '"Oslo"}'], parts
    streamed = stream.get_final_completion()
for reply in (client.chat.completions.create(**asked), streamed):
    message, [call] = reply.choices[0].message, reply.choices[0].message.tool_calls
    assert (message.reasoning_content, message.content, reply.choices[0].finish_reason) == (
        "Wet?",
        "Looking",
        "tool_calls",
    )
    assert (call.function.name, json.loads(call.function.arguments)) == ("rain", {"city": "Oslo"})
result = {"role": "tool", "tool_call_id": call.id, "content": "no"}
again = client.chat.completions.create(
    **{**asked, "messages": [*hello, message, result]}, logprobs=True, top_logprobs=2
)
first = again.choices[0].logprobs.content[0]
assert (first.token, len(first.top_logprobs)) == ("<think>", 2) and first.logprob > -0.01
parsed = client.chat.completions.parse(model="tiny", messages=hello, response_format=Sky).choices[0].message
assert (parsed.reasoning_content, parsed.parsed) == ("Wet?", Sky(sky="grey")), parsed
assert client.chat.completions.create(model="tiny", messages=[*hello, parsed, *hello], max_tokens=1).choices
strict = [
    {"type": "function", "function": {"name": "rain", "parameters": Sky.model_json_schema(), "strict": True}}
]
held = (
    client.chat.completions.create(**{**asked, "tools": strict}, parallel_tool_calls=False).choices[0].message
)
assert (held.content, json.loads(held.tool_calls[0].function.arguments)) == ("Looking", {"sky": "grey"}), held

client = anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, _strict_response_validation=True)
listed = anthropic.Anthropic(base_url=url, api_key=key).models.list()
assert [(one.type, one.display_name, one.created_at.year > 2000) for one in listed] == [
    ("model", "tiny", True)
]
asked = {
    "model": "tiny",
    "max_tokens": 64,
    "messages": hello,
    "tools": [{"name": "rain", "input_schema": schema}],
}
with client.messages.stream(**asked) as stream:
    assert list(stream.text_stream) == ["Looking"]
    streamed = stream.get_final_message()
counted = client.messages.count_tokens(**{name: asked[name] for name in ("model", "messages", "tools")})
for reply in (client.messages.create(**asked), streamed):
    thought, said, call = reply.content
    assert (thought.thinking, said.text, call.name, call.input) == (
        "Wet?",
        "Looking",
        "rain",
        {"city": "Oslo"},
    )
    assert (reply.stop_reason, reply.usage.output_tokens) == ("tool_use", 10)
    assert reply.usage.input_tokens + reply.usage.cache_read_input_tokens == counted.input_tokens
result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "no"}]}
turns = [*hello, {"role": "assistant", "content": reply.content}, result]
again = client.messages.create(**{**asked, "messages": turns}, system="Be brief", stop_sequences=["king"])
assert (again.content[1].text, again.stop_reason, again.stop_sequence) == ("Loo", "stop_sequence", "king")
brief = client.messages.create(**{**asked, "max_tokens": 3}, thinking={"type": "enabled", "budget_tokens": 1})
assert ([block.text for block in brief.content], brief.stop_reason) == (["Looking"], "max_tokens"), brief
begun = client.messages.create(
    model="tiny", max_tokens=9, messages=[*hello, {"role": "assistant", "content": "1"}]
)
assert (begun.content[0].text, begun.stop_reason) == ("END.", "end_turn")
assert client.messages.parse(
    model="tiny", max_tokens=64, messages=hello, output_format=Sky
).parsed_output == Sky(sky="grey")

picture = [{"type": "image", "source": {"type": "url", "url": "a.png"}}]
for kind, name, asker, fields in [
    (anthropic.NotFoundError, "not_found_error", client, {"model": "other"}),
    (anthropic.BadRequestError, "invalid_request_error", client, {"container": "a"}),
    (
        anthropic.BadRequestError,
        "invalid_request_error",
        client,
        {"messages": [{"role": "user", "content": picture}]},
    ),
    (anthropic.AuthenticationError, "authentication_error", client.with_options(api_key="wrong"), {}),
]:
    try:
        asker.messages.create(**{**asked, **fields})
    except kind as error:
        assert (error.body["type"], error.body["error"]["type"]) == ("error", name), error
    else:
        raise AssertionError(f"{fields} was accepted")
