"""What an agent's request costs apart from the model's own work. Run: bench/run overhead [MODEL]

The request has 100 tools and a history of 200 messages. The engine has MODEL's tokenizer and chat template,
on one layer of tiny random weights. Each request differs from the one before in its last words only, so the
prefix cache holds the rest, and the reply is one token. The time runs from connecting to the reply's last
byte. Nothing is subtracted, so it is an upper bound: it includes the tiny model's few tokens.
"""

import argparse
import json
import random
import shutil
import statistics
import struct
import sys
import tempfile
import time
from collections.abc import Callable
from math import prod
from pathlib import Path
from typing import Any, NamedTuple
from urllib.request import Request

from compare import ENGINERY, LOCAL, PEER_BIN, TEXTS, Word, ask, serving

TARGET_MILLISECONDS = 20
TOOLS, MESSAGES = 100, 200
LENGTH, WIDTH = 65_536, 32
SYSTEM = "You are a careful assistant. Use the tools to answer."
WORDS = (TEXTS / "english.txt").read_text().split()
CODE = (TEXTS / "code.txt").read_text()

Json = dict[str, Any]


class Turn(NamedTuple):
    """Four messages: a question, a call, its result and an answer."""

    question: str
    call_id: str
    tool: str
    arguments: Json
    result: str
    answer: str


class Api(NamedTuple):
    name: str
    path: str
    body: Callable[[str], Json]
    is_in_llama_server: bool


class Timing(NamedTuple):
    milliseconds: float
    prompt_tokens: int


def prose(seed: int, words: int) -> str:
    start = random.Random(seed).randrange(len(WORDS) - words)
    return " ".join(WORDS[start : start + words])


def function(number: int) -> Json:
    properties = {
        "path": {"type": "string", "description": prose(1000 + number, 8)},
        "limit": {"type": "integer", "description": prose(2000 + number, 8)},
        "mode": {"type": "string", "enum": ["read", "write", "append"]},
    }
    schema = {"type": "object", "properties": properties, "required": ["path"]}
    return {"name": f"tool_{number}", "description": prose(number, 25), "parameters": schema}


def turn(number: int) -> Turn:
    start = random.Random(number).randrange(len(CODE) - 400)
    return Turn(
        question=prose(3000 + number, 25),
        call_id=f"call{number:05}",
        tool=f"tool_{number}",
        arguments={"path": f"src/file_{number}.py", "limit": number},
        result=CODE[start : start + 400],
        answer=prose(4000 + number, 40),
    )


FUNCTIONS = [function(number) for number in range(TOOLS)]
HISTORY = [turn(number) for number in range(MESSAGES // 4)]


def chat_messages(question: str, write_arguments: Callable[[Json], object]) -> Json:
    """Ollama's chats are OpenAI's, except that a call's arguments are an object and not a JSON text."""
    messages: list[Json] = [{"role": "system", "content": SYSTEM}]
    for past in HISTORY:
        called = {"name": past.tool, "arguments": write_arguments(past.arguments)}
        call = {"id": past.call_id, "type": "function", "function": called}
        messages += [
            {"role": "user", "content": past.question},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": past.call_id, "content": past.result},
            {"role": "assistant", "content": past.answer},
        ]
    messages.append({"role": "user", "content": question})
    return {"messages": messages, "tools": [{"type": "function", "function": one} for one in FUNCTIONS]}


def chat(question: str) -> Json:
    return chat_messages(question, json.dumps) | {"max_tokens": 1}


def ollama(question: str) -> Json:
    return chat_messages(question, dict) | {"options": {"num_predict": 1}}


def responses(question: str) -> Json:
    items: list[Json] = []
    for past in HISTORY:
        call = {"call_id": past.call_id, "name": past.tool, "arguments": json.dumps(past.arguments)}
        items += [
            {"role": "user", "content": past.question},
            {"type": "function_call", **call},
            {"type": "function_call_output", "call_id": past.call_id, "output": past.result},
            {
                "type": "message",
                "role": "assistant",
                "content": [{"type": "output_text", "text": past.answer}],
            },
        ]
    items.append({"role": "user", "content": question})
    tools = [{"type": "function", **one, "strict": False} for one in FUNCTIONS]
    return {"instructions": SYSTEM, "input": items, "tools": tools, "max_output_tokens": 1}


def anthropic(question: str) -> Json:
    messages: list[Json] = []
    for past in HISTORY:
        call = {"type": "tool_use", "id": past.call_id, "name": past.tool, "input": past.arguments}
        result = {"type": "tool_result", "tool_use_id": past.call_id, "content": past.result}
        messages += [
            {"role": "user", "content": past.question},
            {"role": "assistant", "content": [call]},
            {"role": "user", "content": [result]},
            {"role": "assistant", "content": past.answer},
        ]
    messages.append({"role": "user", "content": question})
    tools = [
        {"name": one["name"], "description": one["description"], "input_schema": one["parameters"]}
        for one in FUNCTIONS
    ]
    return {"system": SYSTEM, "messages": messages, "tools": tools, "max_tokens": 1}


APIS = [
    Api("chat completions", "/v1/chat/completions", chat, is_in_llama_server=True),
    Api("Responses", "/v1/responses", responses, is_in_llama_server=True),
    Api("Anthropic's messages", "/v1/messages", anthropic, is_in_llama_server=True),
    Api("Ollama's chat", "/api/chat", ollama, is_in_llama_server=False),
]


def write_tiny_model(checkpoint: Path, folder: Path) -> None:
    """Saves a Llama of one narrow layer, with the checkpoint's tokenizer and template."""
    folder.mkdir()
    for pattern in ["tokenizer*", "special_tokens_map.json", "chat_template.*"]:
        for file in checkpoint.glob(pattern):
            shutil.copyfile(file, folder / file.name)
    original = json.loads((checkpoint / "config.json").read_text())
    config = {key: original.get(key) for key in ["vocab_size", "bos_token_id", "eos_token_id"]} | {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "max_position_embeddings": LENGTH,
        "tie_word_embeddings": True,
    }
    (folder / "config.json").write_text(json.dumps(config))

    shapes = {"embed_tokens": [original["vocab_size"], WIDTH], "norm": [WIDTH]}
    shapes |= {f"layers.0.{name}_layernorm": [WIDTH] for name in ["input", "post_attention"]}
    shapes |= {f"layers.0.self_attn.{name}_proj": [WIDTH, WIDTH] for name in "qkvo"}
    shapes |= {f"layers.0.mlp.{name}_proj": [WIDTH, WIDTH] for name in ["gate", "up", "down"]}
    header, data, numbers = {}, b"", random.Random(0)
    for name, shape in shapes.items():
        values = [numbers.uniform(-0.1, 0.1) for _ in range(prod(shape))]
        offsets = [len(data), len(data) + 4 * len(values)]
        header[f"model.{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
        data += struct.pack(f"<{len(values)}f", *values)
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)


def time_request(url: str, api: Api, number: int) -> Timing:
    body = {"model": "bench", "stream": False, **api.body(f"Now say the number {number}.")}
    request = Request(url + api.path, json.dumps(body).encode(), {"content-type": "application/json"})
    start = time.monotonic()
    with LOCAL.open(request) as response:
        text = response.read()
    milliseconds = 1000 * (time.monotonic() - start)

    reply = json.loads(text)
    # Ollama's counts are at the top level. Anthropic's API counts the cached tokens apart.
    usage = reply.get("usage", reply)
    keys = ["prompt_tokens", "input_tokens", "cache_read_input_tokens", "prompt_eval_count"]
    return Timing(milliseconds, sum(usage.get(key, 0) for key in keys))


def measure(api: Api, ours: str, peer: str, rounds: int) -> bool:
    """Prints a row, and tells whether it meets the target."""
    urls = [ours, peer] if api.is_in_llama_server else [ours]
    # The first request fills the prefix cache, and is not timed.
    tokens = {url: time_request(url, api, 0).prompt_tokens for url in urls}
    times: dict[str, list[float]] = {url: [] for url in urls}
    # The servers take turns, so that other load on the machine falls on both.
    for number in range(1, rounds + 1):
        for url in urls:
            times[url].append(time_request(url, api, number).milliseconds)
            # llama.cpp's threads spin for a moment after their work, which would slow the other server.
            time.sleep(0.05)

    median = statistics.median(times[ours])
    cells = [api.name, f"{tokens[ours]:,}", f"{median:.1f}", f"{max(times[ours]):.1f}"]
    if api.is_in_llama_server:
        theirs = statistics.median(times[peer])
        cells += [f"{tokens[peer]:,}", f"{theirs:.1f}", f"{theirs / median:.2f}"]
    else:
        cells += ["", "", ""]
    print(f"| {' | '.join(cells)} |", flush=True)
    return median < TARGET_MILLISECONDS


def compare(model: str, work: Path, rounds: int) -> bool:
    state: list[Word] = ["--state", work / "state"]
    write_tiny_model(Path(ask("fetch", model, *state)["jobs"][0]["folder"]), work / "model")
    spec = {
        "model": str(work / "model"),
        "quantization": "float16",
        "target": {"batch_size": 1, "sequence_length": LENGTH},
        "validate": {"tokens": 16, "skip": ["perplexity", "context", "kl", "top1"]},
    }
    (work / "jobs").mkdir()
    (work / "jobs/bench.yaml").write_text(json.dumps(spec))
    ask("build", work / "jobs/bench.yaml", "--out", work / "out", *state)

    daemon: list[Word] = [ENGINERY, "run", work / "jobs", *state, "--listen", "127.0.0.1:PORT"]
    server: list[Word] = [PEER_BIN / "llama-server", "-m", work / "out/model.gguf", "-c", LENGTH, "-np", 1]
    server += ["-t", ask("doctor", *state)["threads"], "--jinja", "--port", "PORT"]
    with serving(*daemon) as ours, serving(*server) as peer:
        print(f"{model}: a request of {len(json.dumps(chat(''))) // 1000} kB\n")
        print("| API | prompt tokens | median, ms | slowest, ms ", end="")
        print("| llama-server's tokens | its median, ms | our ratio |\n" + "|---" * 7 + "|")
        return all([measure(api, ours, peer, rounds) for api in APIS])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--rounds", type=int, default=30)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not compare(arguments.model, Path(folder), arguments.rounds))


if __name__ == "__main__":
    main()
