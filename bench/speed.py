"""The kernels' speed through HTTP, beside llama-server on the same file. Run: bench/run speed [TYPE...]"""

import argparse
import json
import random
import statistics
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from compare import ENGINERY, PEER_BIN, TEXTS, Word, ask, serving
from serving import CLIENTS, MODELS, Reply, decoding, post, rate, reply, story

SHORT_PROMPT, LONG_PROMPT, REPLY_TOKENS = 512, 4096, 48
WORDS = (TEXTS / "english.txt").read_text().split()

Prompt = str | list[int]
Tokenize = Callable[[str], list[int]]


class Row(NamedTuple):
    name: str
    tokens_per_second: Callable[[list[Reply]], float]
    # The least ratio to llama-server, for each type that has one.
    targets: dict[str, float]


class Work(NamedTuple):
    """What is asked in one round, and the rows that are read from its replies."""

    prompts: Callable[[int, Tokenize], list[Prompt]]
    reply_tokens: int
    rows: list[Row]


def stories(clients: int) -> Callable[[int, Tokenize], list[Prompt]]:
    return lambda turn, _: [f"{clients}. {story(turn, client)}" for client in range(clients)]


def shuffled(length: int) -> Callable[[int, Tokenize], list[Prompt]]:
    """Each round's prompt starts differently, so that no cache holds it."""

    def prompts(turn: int, tokenize: Tokenize) -> list[Prompt]:
        words = random.Random(length + turn).choices(WORDS, k=length)
        return [tokenize(" ".join(words))[:length]]

    return prompts


def reading(length: int) -> Callable[[list[Reply]], float]:
    return lambda replies: length / (replies[0].times[0] - replies[0].start)


WORKS = [
    Work(
        shuffled(SHORT_PROMPT),
        2,
        [Row("a prompt of 512", reading(SHORT_PROMPT), {"q4_0": 2.8, "q4_k": 2.8, "q8_0": 4})],
    ),
    Work(stories(CLIENTS), REPLY_TOKENS, [Row("eight clients", rate, {"q4_0": 2.5, "q4_k": 2.5, "q8_0": 3})]),
    Work(stories(1), REPLY_TOKENS, [Row("one client", rate, {"q4_0": 1.25, "q4_k": 1.15, "q8_0": 1.4})]),
]
LONG_WORK = Work(
    shuffled(LONG_PROMPT),
    16,
    [
        Row("a prompt of 4,096", reading(LONG_PROMPT), {"q4_0": 3.5}),
        Row("decoding after it", decoding, {"q4_0": 3}),
    ],
)


def measure(servers: dict[str, str], work: Work, rounds: int) -> dict[str, list[list[Reply]]]:
    """The servers take turns, so that other load on the machine falls on both."""

    def tokenize(text: str) -> list[int]:
        body = {"model": "bench", "prompt": text}
        return list(json.load(post(f"{servers['Enginery']}/tokenize", body))["tokens"])

    found: dict[str, list[list[Reply]]] = {name: [] for name in servers}
    for turn in range(rounds):
        prompts = work.prompts(turn, tokenize)
        for name, url in servers.items():
            with ThreadPoolExecutor(len(prompts)) as pool:
                asked = [pool.submit(reply, name, url, one, work.reply_tokens, True) for one in prompts]
            found[name].append([one.result() for one in asked])
    return found


def report(weights: str, row: Row, found: dict[str, list[list[Reply]]]) -> bool:
    ours = [row.tokens_per_second(replies) for replies in found["Enginery"]]
    theirs = [row.tokens_per_second(replies) for replies in found["llama-server"]]
    ratio = statistics.median(own / peer for own, peer in zip(ours, theirs, strict=True))
    target = row.targets.get(weights, 1)
    speeds = f"{statistics.median(ours):.1f} | {statistics.median(theirs):.1f}"
    verdict = "" if ratio >= target else ", **missed**"
    print(f"| `{weights}`, {row.name} | {speeds} | {ratio:.2f} | {target}{verdict} |", flush=True)
    return ratio >= target


def compare(model: str, weights: str, folder: Path, works: list[Work], rounds: int) -> bool:
    length = LONG_PROMPT + 256 if LONG_WORK in works else 1024
    spec = {
        "model": model,
        "quantization": {"weights": weights, "method": "rtn"},
        "target": {"batch_size": CLIENTS, "sequence_length": length},
        # Replies that ignore their end repeat themselves, and a lookup would guess them for free.
        "serve": {"lookup": False},
        "validate": {"tokens": 16, "skip": ["conversion", "perplexity", "kl", "top1", "context"]},
    }
    (folder / "jobs").mkdir()
    (folder / "jobs/bench.yaml").write_text(json.dumps(spec))
    state: list[Word] = ["--state", folder / "state"]
    ask("build", folder / "jobs/bench.yaml", "--out", folder / "out", *state)

    peer: list[Word] = [PEER_BIN / "llama-server", "-m", folder / "out/model.gguf", "--port", "PORT"]
    peer += ["-c", CLIENTS * length, "-np", CLIENTS, "-t", ask("doctor", *state)["threads"]]
    own: list[Word] = [ENGINERY, "run", folder / "jobs", *state, "--listen", "127.0.0.1:PORT"]
    is_met = True
    with ExitStack() as stack:
        servers = {"Enginery": stack.enter_context(serving(*own))}
        servers["llama-server"] = stack.enter_context(serving(*peer))
        for work in works:
            found = measure(servers, work, rounds)
            for row in work.rows:
                is_met &= report(weights, row, found)
    return is_met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", metavar="TYPE", default=["q4_0", "q4_k", "q8_0"])
    parser.add_argument("--model", default=MODELS["1.7B"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--short", action="store_true", help="leave out the prompt of 4,096 tokens")
    arguments = parser.parse_args()
    print("| tokens a second | Enginery | `llama-server` | ratio | target |\n|---|---|---|---|---|")
    is_met = True
    for weights in arguments.types:
        works = [*WORKS, LONG_WORK] if weights == "q4_0" and not arguments.short else WORKS
        with tempfile.TemporaryDirectory() as folder:
            is_met &= compare(arguments.model, weights, Path(folder), works, arguments.rounds)
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
