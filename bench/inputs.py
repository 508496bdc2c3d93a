"""Time and memory for inputs of a usual size and of ten times that. Run: bench/run inputs

It gives status 1 if either grows by half more than the input does.
"""

import hmac
import json
import os
import shutil
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import fleet
from compare import ENGINERY, Cost, ask, run

MAX_GROWTH = 15
WIDTH = 64
LINE = "The river runs past the mill, and on to the sea. "


def hollow(folder: Path, source: Path, layers: int = 2, tokens: int = 0) -> None:
    """A narrow Llama without its weights' bytes, which a plan does not read."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tokenizer, config = (
        json.loads((folder / f"{name}.json").read_text()) for name in ["tokenizer", "config"]
    )
    vocabulary = tokenizer["model"]["vocab"]
    # As in a real vocabulary, each token has its merge, so that the two grow alike.
    for number in range(tokens - len(vocabulary)):
        word = f"z{number}"
        vocabulary[word] = len(vocabulary)
        tokenizer["model"]["merges"].append(f"{word[:-1]} {word[-1]}")
    config |= {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": layers}
    config |= {"num_attention_heads": 1, "num_key_value_heads": 1, "vocab_size": len(vocabulary)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {"embed_tokens": [len(vocabulary), WIDTH], "norm": [WIDTH]}
    matrices = [f"self_attn.{name}" for name in "qkvo"] + [f"mlp.{name}" for name in ["gate", "up", "down"]]
    for layer in range(layers):
        shapes |= {f"layers.{layer}.{name}_proj": [WIDTH, WIDTH] for name in matrices}
        shapes |= {f"layers.{layer}.{name}_layernorm": [WIDTH] for name in ["input", "post_attention"]}
    table, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * WIDTH * (shape[0] if shape[1:] else 1)
        table[f"model.{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(table).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header)
    os.truncate(folder / "model.safetensors", 8 + len(header) + end)


def plan(source: Path, specs: int = 1, prompts: int = 0, layers: int = 2, tokens: int = 0) -> Cost:
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        # In a process of its own: a child starts with its parent's peak.
        if os.fork() == 0:
            hollow(work / "model", source, layers, tokens)
            os._exit(0)
        os.wait()
        spec = {"model": "./model", "validate": {"prompts": [{"chat": LINE * 20, "contains": "a"}] * prompts}}
        (work / "a.yaml").write_text(
            "\n---\n".join(json.dumps(spec | {"name": f"a{n}"}) for n in range(specs))
        )
        return min(run(ENGINERY, "plan", work / "a.yaml", "--state", work / "state") for _ in range(3))


def served(home: Path, work: Callable[[str], object]) -> Cost:
    """By a fresh daemon. The memory is its peak and its replica's together."""
    command = [ENGINERY, "run", str(home / "jobs"), "--state", str(home), "--listen", "127.0.0.1:0", "--json"]
    secret = os.environ | {"ENGINERY_WEBHOOK_SECRET": fleet.SECRET}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=secret) as daemon:
        try:
            assert daemon.stdout
            url = json.loads(daemon.stdout.readline())["url"]
            processes = [daemon.pid, ask("wait", "a", "--url", url)["replica"]]
            for process in processes:
                Path(f"/proc/{process}/clear_refs").write_text("5")
            start = time.monotonic()
            work(url)
            seconds = time.monotonic() - start
            statuses = [Path(f"/proc/{process}/status").read_text() for process in processes]
            return Cost(seconds, sum(1024 * int(text.split("VmHWM:")[1].split()[0]) for text in statuses))
        finally:
            daemon.terminate()


def chat(messages: int, url: str) -> None:
    body = {"model": "a", "messages": [{"role": "user", "content": LINE * 20}] * messages}
    fleet.ask(f"{url}/tokenize", json.dumps(body).encode())


def queue(requests: int, url: str) -> None:
    bodies = [
        json.dumps({"model": "a", "prompt": f"{n} is", "max_tokens": 4}).encode() for n in range(requests)
    ]
    with ThreadPoolExecutor(requests) as clients:
        list(clients.map(partial(fleet.ask, f"{url}/v1/completions"), bodies))


def webhook(megabytes: int, url: str) -> None:
    body = b" " * megabytes * 1_000_000
    signature = hmac.new(fleet.SECRET.encode(), body, "sha256").hexdigest()
    fleet.ask(f"{url}/hooks/github", body, {"x-hub-signature-256": f"sha256={signature}"})


def main(home: Path) -> None:
    source = Path(ask("fetch", fleet.MODEL, "--state", home)["jobs"][0]["folder"])
    (home / "jobs").mkdir()
    (home / "jobs/a.yaml").write_text(f"model: {fleet.MODEL}")
    inputs: list[tuple[str, int, Callable[[int], Cost]]] = [
        ("specs in a file", 10, lambda size: plan(source, specs=size)),
        ("prompts of 1 kB in a spec", 25, lambda size: plan(source, prompts=size)),
        ("layers in a table of tensors", 50, lambda size: plan(source, layers=size)),
        ("tokens in a vocabulary", 128_000, lambda size: plan(source, tokens=size)),
        ("messages of 1 kB, rendered and tokenized", 100, lambda size: served(home, partial(chat, size))),
        ("requests at once", 25, lambda size: served(home, partial(queue, size))),
        ("MB in a webhook", 2, lambda size: served(home, partial(webhook, size))),
    ]
    print("| input | sizes | seconds | MB | growth of time |\n|---|---|---|---|---|")
    growths = []
    for name, size, measure in inputs:
        one, ten = measure(size), measure(10 * size)
        seconds, memory = f"{one.seconds:.2f}; {ten.seconds:.2f}", f"{one[1] / 1e6:.0f}; {ten[1] / 1e6:.0f}"
        growth = ten.seconds / one.seconds
        print(f"| {name} | {size:,}; {10 * size:,} | {seconds} | {memory} | {growth:.1f} |", flush=True)
        growths += [large / small for small, large in zip(one, ten, strict=True)]
    sys.exit(max(growths) > MAX_GROWTH)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
