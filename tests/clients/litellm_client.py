"""LiteLLM, through each of its providers that fits. Argument: URL.

The parrot reasons, speaks and calls the tool `rain`. Once the prompt has a tool's result, it says `END.`.
"""

import sys

import litellm

url = sys.argv[1]
schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
tools = [{"type": "function", "function": {"name": "rain", "parameters": schema}}]
hello = {"role": "user", "content": "Hello"}

for provider, base in [
    ("hosted_vllm", f"{url}/v1"),
    ("openai", f"{url}/v1"),
    ("anthropic", url),
    ("ollama_chat", url),
]:
    asked = {"model": f"{provider}/tiny", "api_base": base, "api_key": "unused", "tools": tools}
    whole = litellm.completion(**asked, messages=[hello])
    streamed = litellm.stream_chunk_builder(list(litellm.completion(**asked, messages=[hello], stream=True)))
    for reply in (whole, streamed):
        message = reply.choices[0].message
        [call] = message.tool_calls
        assert (message.reasoning_content, message.content) == ("Wet?", "Looking"), (provider, reply)
        assert (call.function.name, call.function.arguments) == ("rain", '{"city": "Oslo"}'), (
            provider,
            reply,
        )

        result = {"role": "tool", "tool_call_id": call.id, "content": "no"}
        last = litellm.completion(**asked, messages=[hello, message, result])
        assert last.choices[0].message.content == "END.", (provider, last)

settings = {"api_base": f"{url}/v1", "api_key": "unused"}
texts = ["Rivers carry sand.", "Boil an egg for six minutes."]
vectors = litellm.embedding(model="hosted_vllm/vectors", input=texts, **settings)
assert [len(one["embedding"]) for one in vectors.data] == [384, 384]
ranking = litellm.rerank("hosted_vllm/reranker", "How long do I boil an egg?", texts, **settings)
assert [one["index"] for one in ranking.results] == [1, 0], ranking
