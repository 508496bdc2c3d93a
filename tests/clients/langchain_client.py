"""LangChain's chat model and its agent, through each of OpenAI's two APIs. Argument: URL.

The parrot reasons, speaks and calls the tool `rain`. Once the prompt has a tool's result, it says `END.`.
"""

import sys
from typing import Literal

import pydantic
from langchain.agents import create_agent
from langchain_core.messages import HumanMessage
from langchain_core.messages.content import create_text_block
from langchain_openai import ChatOpenAI, OpenAI

settings = {"model": "tiny", "base_url": f"{sys.argv[1]}/v1", "api_key": "unused"}
cities = []


def rain(city: str) -> str:
    """Tells whether it rains."""
    cities.append(city)
    return "no"


class Sky(pydantic.BaseModel):
    sky: Literal["grey"]


for chat in (ChatOpenAI(**settings), ChatOpenAI(**settings, use_responses_api=True)):
    # LangChain gives each block an `id`.
    hello = HumanMessage(content_blocks=[create_text_block("Hello")])
    assert chat.invoke([hello]).text.startswith("Looking")
    assert chat.with_structured_output(Sky).invoke("Hello") == Sky(sky="grey")

    with_tool = chat.bind_tools([rain])
    first, *rest = with_tool.stream("Hello")
    for reply in (with_tool.invoke("Hello"), first + rest):
        calls = [(call["name"], call["args"]) for call in reply.tool_calls]
        assert (reply.text, calls) == ("Looking", [("rain", {"city": "Oslo"})]), reply

    cities.clear()
    state = create_agent(chat, tools=[rain]).invoke({"messages": [hello]})
    assert (state["messages"][-1].text, cities) == ("END.", ["Oslo"]), state

# The older interface sends its prompts as one list.
assert OpenAI(**settings).batch(["1", "6"]) == ["END.", "F"]
