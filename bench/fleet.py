"""The daemon with 1,000 specs in git. Start it with `bench/run fleet`. A missed target gives status 1."""

import argparse
import hmac
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

ENGINERY = os.environ["ENGINERY"]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SECRET = "benchmark"
SERVED = 10
ROUNDS = 9
# Three polls, and three rounds of upkeep.
IDLE_SECONDS = 180
LOCAL = build_opener(ProxyHandler({}))


def git(work: Path, *arguments: str) -> str:
    identity = ["-c", "user.name=Benchmark", "-c", "user.email=bench@example.invalid"]
    return subprocess.check_output(["git", *identity, *arguments], cwd=work, text=True).strip()


def commit(work: Path, specs: dict[str, dict[str, Any]]) -> str:
    for name, keys in specs.items():
        (work / f"{name}.yaml").write_text(json.dumps({"model": MODEL, **keys}))
    git(work, "add", "--all")
    git(work, "commit", "--quiet", "--message", "Change the specs")
    return git(work, "rev-parse", "HEAD")


def ask(url: str, body: bytes | None = None, headers: dict[str, str] | None = None) -> Any:
    with LOCAL.open(Request(url, body, headers or {})) as reply:
        return json.load(reply)


def webhook(url: str, head: str) -> None:
    body = json.dumps({"after": head}).encode()
    signature = hmac.new(SECRET.encode(), body, "sha256").hexdigest()
    ask(
        f"{url}/hooks/github", body, {"x-hub-signature-256": f"sha256={signature}", "x-github-delivery": head}
    )


def seconds(work: Callable[[], object]) -> float:
    start = time.monotonic()
    work()
    return time.monotonic() - start


def settle(url: str, count: int) -> None:
    while True:
        jobs = ask(f"{url}/api/v1/jobs")["jobs"]
        if failed := [job["error"] for job in jobs if job["phase"] == "failed"]:
            sys.exit(failed[0])
        if sum(job["phase"] in ("ready", "built") for job in jobs) == count:
            return
        time.sleep(2)


def switch(work: Path, url: str, weights: str, engine: str) -> float:
    """From the webhook to the first reply that the other engine gives."""
    head = commit(work, {"live": {"quantization": weights}})
    question = json.dumps({"model": "live", "prompt": "The", "max_tokens": 1}).encode()

    def until_served() -> None:
        webhook(url, head)
        while ask(f"{url}/v1/completions", question)["system_fingerprint"] != engine:
            time.sleep(0.05)

    return seconds(until_served)


def processor_seconds(process: int) -> float:
    """Of the daemon, the git commands that it has run, and its replicas."""
    children = [
        word for task in Path(f"/proc/{process}/task").glob("*/children") for word in task.read_text().split()
    ]
    stats = [
        Path(f"/proc/{one}/stat").read_text().rpartition(")")[2].split() for one in [str(process), *children]
    ]
    return sum(int(ticks) for fields in stats for ticks in fields[11:15]) / os.sysconf("SC_CLK_TCK")


def measure(work: Path, url: str, process: int, count: int) -> list[tuple[str, float, float, float]]:
    engines = {}
    for weights in ["q4_k", "int8"]:
        commit(work, {"live": {"quantization": weights}})
        engines[weights] = json.loads(
            subprocess.check_output([ENGINERY, "wait", "live", "--url", url, "--json"])
        )["release"]
    specs = {
        f"job-{index}": {"labels": {"team": f"t{index % 20}"}, "serve": index < SERVED}
        for index in range(1, count)
    }
    webhook(url, commit(work, specs))
    print(f"{count} jobs were built in {seconds(lambda: settle(url, count)):.0f} s", file=sys.stderr)

    turns = (["q4_k", "int8"] * ROUNDS)[:ROUNDS]
    switches = [switch(work, url, weights, engines[weights]) for weights in turns]
    statuses = [
        1000 * seconds(lambda: subprocess.check_output([ENGINERY, "status", "--url", url]))
        for _ in range(ROUNDS)
    ]
    before = processor_seconds(process)
    time.sleep(IDLE_SECONDS)
    idle = 100 * (processor_seconds(process) - before) / IDLE_SECONDS
    return [
        (
            "webhook to a reply of an engine that is already built, s",
            statistics.median(switches),
            max(switches),
            2,
        ),
        ("`enginery status`, ms", statistics.median(statuses), max(statuses), 200),
        ("idle, % of a core", idle, idle, 1),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--specs", type=int, default=1000)
    count = parser.parse_args().specs
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder, "specs")
        git(Path(folder), "init", "--quiet", "specs")
        git(work, "commit", "--quiet", "--allow-empty", "--message", "Begin")
        command = [
            ENGINERY,
            "run",
            work.as_uri(),
            "--state",
            f"{folder}/state",
            "--listen",
            "127.0.0.1:0",
            "--json",
        ]
        variables = {**os.environ, "ENGINERY_WEBHOOK_SECRET": SECRET, "ENGINERY_LOG": "warn"}
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=variables) as daemon:
            try:
                assert daemon.stdout
                rows = measure(work, json.loads(daemon.stdout.readline())["url"], daemon.pid, count)
            finally:
                daemon.terminate()
    print("| | median | worst | target |\n|---|---|---|---|")
    for name, median, worst, target in rows:
        print(f"| {name} | {median:.2f} | {worst:.2f} | under {target} |")
    sys.exit(any(median >= target for _, median, _, target in rows))


if __name__ == "__main__":
    main()
