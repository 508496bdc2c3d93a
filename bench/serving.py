"""Serving beside llama-server and Ollama, on the same file. Run: bench/run serving [MODEL...]"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count, pairwise
from pathlib import Path
from typing import Any, NamedTuple
from urllib.request import Request

from compare import ENGINERY, LOCAL, PEER_BIN, TEXTS, Word, ask, run, serving

MODELS = {
    "1.7B": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
CLIENTS, LENGTH = 8, 1024
PLACES = ["harbour", "desert", "library", "orchard", "glacier", "market", "lighthouse", "railway"]
PEOPLE = [
    "baker",
    "pilot",
    "nurse",
    "painter",
    "farmer",
    "judge",
    "sailor",
    "teacher",
    "tailor",
    "miner",
    "poet",
    "clerk",
]
BANDWIDTH = """
import sys, time, torch
torch.set_num_threads(int(sys.argv[1]))
values, times = torch.ones(1 << 28), []
for _ in range(9):
    start = time.monotonic(); values.sum(); times.append(time.monotonic() - start)
print(4 * len(values) / min(times))
"""


class Work(NamedTuple):
    name: str
    clients: int
    tokens: int
    target: float
    message: Callable[[int, int], str]


class Reply(NamedTuple):
    start: float
    times: list[float]
    tokens: int


def story(turn: int, client: int) -> str:
    return f"A {PEOPLE[turn % len(PEOPLE)]} comes to the {PLACES[client]}. Write a long story about it."


def passage(turn: int) -> str:
    """Prose and code by turns, and never the same."""
    text = (TEXTS / ["english.txt", "code.txt"][turn % 2]).read_text()
    starts = [0, *(found.end() for found in re.finditer("\n\n+", text))]
    return text[starts[turn // 2 % len(starts)] :][:520].strip()


def quote(turn: int, _: int) -> str:
    return f"Copy this exactly:\n\n{passage(turn)}"


def edit(turn: int, _: int) -> str:
    """Every fourth long word has two letters swapped."""
    numbers = count()

    def spoilt(word: re.Match[str]) -> str:
        return word[0] if next(numbers) % 4 != 3 else word[1] + word[3] + word[2] + word[4]

    text = re.sub(r"\b([a-z]{2})([a-z])([a-z])([a-z]+)", spoilt, passage(turn + 1))
    return f"Copy this, and correct its spelling mistakes:\n\n{text}"


WORKS = [
    Work("one client", 1, 96, 0.98, story),
    Work("eight clients", CLIENTS, 48, 1.05, story),
    Work("editing", 1, 96, 1.5, edit),
    Work("quoting", 1, 96, 1.5, quote),
]


def post(url: str, body: Any) -> Any:
    return LOCAL.open(Request(url, json.dumps(body).encode(), {"content-type": "application/json"}))


def reply(name: str, url: str, prompt: str | list[int], tokens: int, ignores_end: bool = False) -> Reply:
    """Greedy and streamed. Ollama's own route is the one that takes a prompt as it is."""
    start, times, last = time.monotonic(), [], {}
    body: dict[str, Any] = {"model": "bench", "prompt": prompt, "stream": True}
    if name == "Ollama":
        path, options = "api/generate", {"temperature": 0, "num_predict": tokens, "repeat_penalty": 1}
        body |= {"raw": True, "options": {**options, "num_thread": THREADS}}
    else:
        path = "v1/completions"
        body |= {"temperature": 0, "max_tokens": tokens, "stream_options": {"include_usage": True}}
        body["ignore_eos"] = ignores_end
    with post(f"{url}/{path}", body) as lines:
        for line in lines:
            if (line := line.removeprefix(b"data: ")).startswith(b"{"):
                last = json.loads(line)
                if last.get("response") or any(choice["text"] for choice in last.get("choices", [])):
                    times.append(time.monotonic())
    return Reply(start, times, last.get("eval_count") or last["usage"]["completion_tokens"])


def measure(
    servers: dict[str, str], work: Work, rounds: int, chat: Callable[[str], str]
) -> dict[str, list[list[Reply]]]:
    """In short turns whose order rotates, so that other load on the machine falls on all."""
    found: dict[str, list[list[Reply]]] = {name: [] for name in servers}
    for turn in range(rounds):
        prompts = [
            chat(work.message(turn + rounds * (work.clients > 1), client)) for client in range(work.clients)
        ]
        for name in ([*servers] * 2)[turn % len(servers) :][: len(servers)]:
            with ThreadPoolExecutor(work.clients) as pool:
                asked = [pool.submit(reply, name, servers[name], prompt, work.tokens) for prompt in prompts]
            found[name].append([one.result() for one in asked])
    return found


def rate(replies: list[Reply]) -> float:
    """From the first request to the last token, so the prompts count."""
    return sum(one.tokens for one in replies) / (
        max(one.times[-1] for one in replies) - min(one.start for one in replies)
    )


def decoding(replies: list[Reply]) -> float:
    """One client's tokens a second after its first."""
    return sum(one.tokens - 1 for one in replies) / sum(one.times[-1] - one.times[0] for one in replies)


def report(work: Work, found: dict[str, list[list[Reply]]], share: float) -> bool:
    """`share` is that of the memory's bandwidth which one token a second takes."""
    ratios, ours = [], decoding([one for turn in found["Enginery"] for one in turn])
    for name, rounds in found.items():
        replies = [one for turn in rounds for one in turn]
        ratios.append(
            statistics.median(rate(a) / rate(b) for a, b in zip(found["Enginery"], rounds, strict=True))
        )
        first = statistics.median(one.times[0] - one.start for one in replies)
        gap = statistics.quantiles([b - a for one in replies for a, b in pairwise(one.times)], n=100)[-1]
        cells = [
            f"{statistics.median(map(rate, rounds)):.1f}",
            f"{ratios[-1]:.2f}",
            f"{ours / decoding(replies):.2f}",
            f"{first:.2f}",
            f"{1000 * gap:.0f}",
        ]
        used = f"{decoding(replies) * share:.0%}" if work is WORKS[0] else ""
        print(
            f"| {work.name} | {name} | {' | '.join(cells)} | {used} |",
            flush=True,
        )
    return min(ratios[1:]) >= work.target


def bytes_per_token(checkpoint: Path, file: Path) -> float:
    config = json.loads((checkpoint / "config.json").read_text())
    idle = config.get("num_local_experts", 0) - config.get("num_experts_per_tok", 0)
    unread = 3 * idle * config["num_hidden_layers"] * config["hidden_size"] * config["intermediate_size"]
    return float(file.stat().st_size - unread * 4.5 / 8)


def compare(model: str, work: Path, rounds: int, bandwidth: float) -> bool:
    (work / "jobs").mkdir()
    spec = {"model": model, "target": {"batch_size": CLIENTS, "sequence_length": LENGTH}}
    validate = {"tokens": 16, "skip": ["conversion", "perplexity", "kl", "top1"]}
    (work / "jobs/bench.yaml").write_text(
        json.dumps({**spec, "quantization": {"weights": "q4_0", "method": "rtn"}, "validate": validate})
    )
    state: list[Word] = ["--state", work / "state"]
    checkpoint, file = Path(ask("fetch", model, *state)["jobs"][0]["folder"]), work / "out/model.gguf"
    print(f"\n{model}: {ask('build', work / 'jobs/bench.yaml', '--out', work / 'out', *state)['tuning']}\n")
    os.sync()
    peer: list[Word] = [
        PEER_BIN / "llama-server",
        "-m",
        file,
        "-c",
        CLIENTS * LENGTH,
        "-np",
        CLIENTS,
        "-t",
        THREADS,
        "--port",
        "PORT",
    ]
    settings = [
        f"OLLAMA_MODELS={work}/ollama",
        f"OLLAMA_NUM_PARALLEL={CLIENTS}",
        f"OLLAMA_CONTEXT_LENGTH={LENGTH}",
    ]
    ollama = [
        "env",
        f"HOME={work}",
        "OLLAMA_KEEP_ALIVE=-1",
        *settings,
        "OLLAMA_HOST=127.0.0.1:PORT",
        os.environ["OLLAMA"],
    ]
    commands: dict[str, list[Word]] = {
        "Enginery": [ENGINERY, "run", work / "jobs", *state, "--listen", "127.0.0.1:PORT"],
        "llama-server": peer,
        "with `--spec-default`": [*peer, "--spec-default"],
        "with `ngram-simple`": [*peer, "--spec-type", "ngram-simple"],
    }
    with ExitStack() as stack:
        servers = {name: stack.enter_context(serving(*command)) for name, command in commands.items()}
        servers["Ollama"] = stack.enter_context(serving(*ollama, "serve", ready=lambda url: LOCAL.open(url)))
        (work / "Modelfile").write_text(f"FROM {file}")
        run(
            "env",
            f"HOME={work}",
            f"OLLAMA_HOST={servers['Ollama']}",
            os.environ["OLLAMA"],
            "create",
            "bench",
            "-f",
            work / "Modelfile",
        )

        def chat(message: str) -> str:
            body = {"model": "bench", "messages": [{"role": "user", "content": message}]}
            ids = json.load(post(f"{servers['Enginery']}/tokenize", body))["tokens"]
            return str(json.load(post(f"{servers['llama-server']}/detokenize", {"tokens": ids}))["content"])

        for name, url in servers.items():
            reply(name, url, chat("Hello"), 4)
        print("| work | server | tokens a second | our ratio | without the prompt ", end="")
        print("| first token, s | 99% gap, ms | bandwidth |\n" + "|---" * 8 + "|")
        share = bytes_per_token(checkpoint, file) / bandwidth
        return all([report(own, measure(servers, own, rounds, chat), share) for own in WORKS])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(MODELS)}; default: both")
    parser.add_argument("--rounds", type=int, default=5)
    arguments, met = parser.parse_args(), True
    bandwidth = float(subprocess.check_output([os.environ["PEER_PYTHON"], "-c", BANDWIDTH, str(THREADS)]))
    print(f"{THREADS} threads read {bandwidth / 1e9:.1f} GB a second.")
    for name in arguments.models or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            met &= compare(MODELS[name], Path(folder), arguments.rounds, bandwidth)
    sys.exit(not met)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as spare:
        THREADS = ask("doctor", "--state", spare)["threads"]
    main()
