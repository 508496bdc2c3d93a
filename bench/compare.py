"""Enginery beside stock llama.cpp, in one run. Start it with bench/run. A missed target gives status 1."""

import argparse
import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from urllib.request import ProxyHandler, Request, build_opener

ENGINERY = os.environ["ENGINERY"]
PEER_BIN = Path(os.environ.get("PEER_BIN", ""))
TEXTS = Path(__file__).parent.parent / "engine/gate/text"
GATE_TOKENS = 2048
REPLY_TOKENS = 32
ROUNDS = 20
LOCAL = build_opener(ProxyHandler({}))

Word = str | int | Path


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int


def run(*command: Word) -> Cost:
    print("+", *command, file=sys.stderr)
    with tempfile.TemporaryFile("w+") as log:
        start = time.monotonic()
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.monotonic() - start
        if status != 0:
            log.seek(0)
            sys.exit(log.read())
    return Cost(seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))


def ask(*arguments: Word) -> Any:
    return json.loads(subprocess.check_output([ENGINERY, *map(str, arguments), "--json"]))


def warm(checkpoint: Path, *program: Word) -> None:
    """A virtual machine may drop files from its page cache after a minute without use."""
    run(*program, "--help")
    for path in filter(Path.is_file, checkpoint.iterdir()):
        with path.open("rb") as file:
            while file.read(1 << 20):
                pass


def by_hand(checkpoint: Path, work: Path, threads: int) -> dict[str, Cost]:
    text, wide, narrow, base = (work / name for name in ["text", "bf16.gguf", "q4_k.gguf", "base.kld"])
    text.write_bytes(b"".join(path.read_bytes() for path in sorted(TEXTS.iterdir())))
    convert: list[Word] = [os.environ["PEER_PYTHON"], Path(os.environ["PEER"], "convert_hf_to_gguf.py")]
    perplexity: list[Word] = [PEER_BIN / "llama-perplexity", "-c", 512, "-t", threads]
    perplexity += ["--kl-divergence-base", base]
    warm(checkpoint, *convert)
    return {
        "convert": run(*convert, checkpoint, "--outtype", "bf16", "--outfile", wide),
        "quantize": run(PEER_BIN / "llama-quantize", wide, narrow, "Q4_K_M", threads),
        "original's logits": run(*perplexity, "-m", wide, "-f", text, "--chunks", GATE_TOKENS // 512),
        "KL": run(*perplexity, "-m", narrow, "--kl-divergence"),
    }


@contextmanager
def serving(*command: Word, ready: Callable[[str], object] | None = None) -> Iterator[str]:
    """Runs a server, with a free port in place of PORT, and gives its address once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    url, words = f"http://127.0.0.1:{port}", [str(word).replace("PORT", port) for word in command]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while not answers(ready or tokens_per_second, url):
                if process.poll() is not None:
                    sys.exit(f"{words} ended with {process.returncode}")
                time.sleep(0.5)
            yield url
        finally:
            process.terminate()


def answers(ready: Callable[[str], object], url: str) -> bool:
    try:
        return bool(ready(url))
    except OSError:
        return False


def tokens_per_second(url: str) -> float:
    """As one client sees it, from the request to the last byte of a streamed greedy reply."""
    body = {
        "model": "bench",
        # One token, so that a prompt cache has nothing to save.
        "prompt": "The",
        "temperature": 0,
        "max_tokens": REPLY_TOKENS,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    request = Request(
        f"{url}/v1/completions", json.dumps(body).encode(), {"content-type": "application/json"}
    )
    start = time.monotonic()
    with LOCAL.open(request) as reply:
        chunks = [line for line in reply if line.startswith(b"data: {")]
    seconds = time.monotonic() - start
    return int(json.loads(chunks[-1][6:])["usage"]["completion_tokens"]) / seconds


def serve_both(work: Path, threads: int) -> tuple[float, float, float]:
    """Our rate, theirs, and the ratio within a round."""
    daemon: list[Word] = [ENGINERY, "run", work / "jobs", "--state", work / "state"]
    server: list[Word] = [PEER_BIN / "llama-server", "-m", work / "out/model.gguf", "-c", 4096, "-t", threads]
    with serving(*daemon, "--listen", "127.0.0.1:PORT") as ours, serving(*server, "--port", "PORT") as theirs:
        # In short turns, each side first as often, so that other load on the machine falls on both.
        orders = [(ours, theirs), (theirs, ours)] * ROUNDS
        rounds = [{url: tokens_per_second(url) for url in order} for order in orders[:ROUNDS]]
    return (
        statistics.median(rates[ours] for rates in rounds),
        statistics.median(rates[theirs] for rates in rounds),
        statistics.median(rates[ours] / rates[theirs] for rates in rounds),
    )


def step_costs(out: Path) -> dict[str, Cost]:
    """From the report in a build's `--out` folder."""
    steps = json.loads((out / "report.json").read_text())["steps"]
    return {step["name"]: Cost(step["seconds"], step["peak_memory_bytes"] or 0) for step in steps}


def in_one_command(checkpoint: Path, work: Path) -> dict[str, Cost]:
    """From an empty state folder, so that nothing is cached."""
    shutil.rmtree(work / "state", ignore_errors=True)
    warm(checkpoint, ENGINERY)
    whole = run(ENGINERY, "build", work / "jobs/bench.yaml", "--out", work / "out", "--state", work / "state")
    return {**step_costs(work / "out"), "all": whole}


def median_seconds(builds: list[dict[str, Cost]], *steps: str) -> float:
    return statistics.median(sum(costs[step].seconds for step in steps) for costs in builds)


def gigabytes(builds: list[dict[str, Cost]], *steps: str) -> float:
    return max(costs[step].peak_bytes for costs in builds for step in steps) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--builds", type=int, default=3, help="how often each side builds; the median counts")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        doctor = ask("doctor", "--state", work / "spare")
        threads = doctor["threads"]
        checkpoint = Path(ask("fetch", arguments.model, "--state", work / "spare")["jobs"][0]["folder"])
        (work / "jobs").mkdir()
        spec = {"model": arguments.model, "quantization": "q4_k", "validate": {"tokens": GATE_TOKENS}}
        (work / "jobs/bench.yaml").write_text(json.dumps(spec))

        ours, peer = [], []
        for _ in range(arguments.builds):
            ours.append(in_one_command(checkpoint, work))
            peer.append(by_hand(checkpoint, work, threads))
            os.sync()
        rates = serve_both(work, threads)

    print(f"{arguments.model}, {threads} threads, {' '.join(doctor['kernels'])}\n")
    for who, builds in [("Enginery", ours), ("llama.cpp", peer)]:
        for step in builds[0]:
            times = "".join(f"{costs[step].seconds:7.1f}" for costs in builds)
            print(f"{who:10} {step:18} {times} s {gigabytes(builds, step):6.2f} GB")

    whole = median_seconds(ours, "all"), median_seconds(peer, *peer[0])
    compiled = median_seconds(ours, "compile"), median_seconds(peer, "convert", "quantize")
    rows = [
        ("checkpoint to validated engine, s", *whole, whole[1] / whole[0], 1.5),
        ("compile alone, s", *compiled, compiled[1] / compiled[0], 4),
        ("one client, tokens a second", *rates, 0.95),
    ]
    print("\n| | Enginery | llama.cpp | ratio | target |\n|---|---|---|---|---|")
    for name, our_figure, their_figure, ratio, target in rows:
        print(f"| {name} | {our_figure:.1f} | {their_figure:.1f} | {ratio:.2f} | at least {target} |")
    peak, their_peak = (
        gigabytes(ours, "compile", "reference"),
        gigabytes(peer, "convert", "quantize", "original's logits"),
    )
    name = "peak memory of compile and reference, GB"
    print(f"| {name} | {peak:.2f} | {their_peak:.2f} | {their_peak / peak:.1f} | under 1.5 GB |")
    sys.exit(any(ratio < target for *_, ratio, target in rows) or peak >= 1.5)


if __name__ == "__main__":
    main()
