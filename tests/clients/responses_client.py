"""OpenAI's client and its Agents SDK at /v1/responses. Arguments: URL KEY.

The parrot reasons, speaks and calls the tool `rain`. Once the prompt has a tool's result, it says `END.`.
"""

import sys
from typing import Literal

import agents
import openai
import pydantic

url, key = sys.argv[1:]
settings = {"base_url": f"{url}/v1", "api_key": key, "max_retries": 0}
client = openai.OpenAI(**settings, _strict_response_validation=True)
schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
tools = [{"type": "function", "name": "rain", "parameters": schema, "strict": False}]
asked = {"model": "tiny", "input": "Hello", "tools": tools}

with client.responses.stream(**asked) as stream:
    events = list(stream)
    streamed = stream.get_final_response()
assert [event.sequence_number for event in events] == list(range(len(events)))
parts = [event.delta for event in events if event.type == "response.function_call_arguments.delta"]
assert parts == ['{"city": ', '"Oslo"}'], parts
for reply in (client.responses.create(**asked), streamed):
    thought, said, call = reply.output
    assert (thought.content[0].text, reply.output_text, reply.status) == ("Wet?", "Looking", "completed")
    assert (call.name, call.arguments) == ("rain", '{"city": "Oslo"}')
    assert (reply.usage.output_tokens, reply.usage.output_tokens_details.reasoning_tokens) == (10, 2)

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "no"}
    hello = {"role": "user", "content": "Hello"}
    references = [{"type": "item_reference", "id": item.id} for item in reply.output]
    followers = [
        client.responses.create(**{**asked, "input": [result]}, previous_response_id=reply.id),
        client.responses.create(**{**asked, "input": [hello, *reply.output, result]}),
        client.responses.create(**{**asked, "input": [hello, *references, result]}),
    ]
    assert {(one.output_text, one.usage.input_tokens) for one in followers} == {
        ("END.", followers[1].usage.input_tokens)
    }
    assert client.responses.retrieve(reply.id).output_text == "Looking"

client.responses.delete(streamed.id)
for gone in (streamed, client.responses.create(**asked, store=False)):
    try:
        client.responses.create(**asked, previous_response_id=gone.id)
    except openai.NotFoundError as error:
        assert error.param == "previous_response_id", error
    else:
        raise AssertionError("the response was kept")

cut = client.responses.create(**asked, max_output_tokens=4)
assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


class Sky(pydantic.BaseModel):
    sky: Literal["grey"]


assert client.responses.parse(model="tiny", input="Hello", text_format=Sky).output_parsed == Sky(sky="grey")

cities = []


@agents.function_tool
def rain(city: Literal["Oslo"]) -> str:
    """Tells whether it rains."""
    cities.append(city)
    return "no"


agents.set_tracing_disabled(True)
agents.set_default_openai_client(openai.AsyncOpenAI(**settings), use_for_tracing=False)
# The SDK's tools are strict, and a grammar takes the parrot off its script, so that it would call for ever.
one_call = agents.ModelSettings(parallel_tool_calls=False)
agent = agents.Agent(name="Forecaster", model="tiny", tools=[rain], model_settings=one_call)
assert (agents.Runner.run_sync(agent, "Hello").final_output, cities) == ("END.", ["Oslo"])
