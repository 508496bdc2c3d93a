"""Writes what the fuzzers start from. Run by scripts/fuzz: seeds.py CHECKPOINTS WORK"""

import json
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
MADE, WORK = map(Path, sys.argv[1:])
MAX_BYTES = 1 << 20
TEXT_FILES = ("token", "vocab", "merges", "chat_template", "generation_config")
WEIGHTS = (".safetensors", ".bin", ".pth", ".npz", ".gguf")

Seed = tuple[str, str, bytes]


def cases() -> Iterator[Seed]:
    for made in sorted(MADE.glob("*/*/_spec.yaml")):
        name = "-".join(made.parts[-3:-1])
        case = shutil.copytree(made.parent, WORK / "originals" / name)
        (case / "jobs").mkdir(exist_ok=True)
        (case / "jobs/tiny.yaml").write_text("extends: ../_spec.yaml")
        for file in sorted(case.glob("*/**/*")):
            if file.is_dir() or file.parent.name == "jobs" or file.stat().st_size > MAX_BYTES:
                continue
            if file.suffix in WEIGHTS:
                yield "header", file.name, file.read_bytes()
            else:
                target = "tokenizer" if any(word in file.name for word in TEXT_FILES) else "checkpoint"
                yield target, f"{name}/{file.relative_to(case)}", file.read_bytes()
    shutil.copytree(WORK / "originals", WORK / "cases")


def specs() -> Iterator[Seed]:
    """The examples and the docs' specs, whole and key by key, on models that are here."""
    texts = [file.read_text() for file in sorted(ROOT.glob("examples/**/*.yaml"))]
    for page in sorted(ROOT.glob("docs/*.md")):
        texts += re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL)
    for case in ["wide-tied", "wide-mixtral"]:
        place = f"{case}/jobs/tiny.yaml"
        for text in texts:
            yield "spec", place, re.sub(r"(?m)^model: \S+", "model: ../model", text).encode()
            for spec in yaml.safe_load_all(text):
                for part in [spec, *({key: value} for key, value in spec.items())]:
                    yield "spec", place, json.dumps(part | {"model": {"path": "../model"}}).encode()


def webhooks() -> Iterator[Seed]:
    pushed = {"ref": "refs/heads/main", "oldSha": None, "newSha": "0" * 40}
    body = {"event": {"scope": "repo"}, "repo": {"type": "model", "name": "a/b"}, "updatedRefs": [pushed]}
    signed = {"webhook-id": "a", "webhook-timestamp": "1", "webhook-signature": "v1,YQ== v1,Yg=="}
    for sender, headers in [
        ("huggingface", {"x-webhook-secret": "secret"}),
        ("gitlab", {"x-gitlab-token": "secret", "x-gitlab-event": "Push Hook", "idempotency-key": "a"}),
        ("gitlab", signed),
        ("github", {"x-hub-signature-256": "sha256=00", "x-github-event": "push", "x-github-delivery": "a"}),
        ("gitea", {"x-gitea-signature": "00", "x-gitea-event": "create"}),
    ]:
        yield "webhook", sender, json.dumps({"headers": headers, "body": body}).encode()


def requests() -> Iterator[Seed]:
    for route, bodies in json.loads((Path(__file__).parent / "requests.json").read_text()).items():
        for body in bodies:
            yield "request", route, json.dumps({"model": "tiny"} | body).encode()


def replies() -> Iterator[Seed]:
    """The published templates' turns; for the planner, a few of them and a `response_template`."""
    turns = json.loads((WORK / "turns.json").read_text())
    config = json.loads((WORK / "originals/wide-tied/model/tokenizer_config.json").read_text())
    place = "wide-tied/model/tokenizer_config.json"
    for turn in turns:
        yield "reply", turn["name"], turn["reply"].encode()
    for turn in turns[::8]:
        source = Path(turn["path"]).read_text()
        yield "tokenizer", place, json.dumps(config | {"chat_template": source}).encode()
    tag = {"tag_pattern": r"<a (?P<key>\w+)>\s*(?P<value>.*?)</a>"}
    calls = {
        "open_pattern": r"<do (?P<name>\w+)>",
        "close": "</do>",
        "content": "xml-inline",
        "content_args": tag,
    }
    fields = {"thinking": {"open": "<a>", "close": ["</a>"]}, "tool_calls": calls, "content": {}}
    declared = {"chat_template": "{{ messages[0].content }}", "response_template": {"fields": fields}}
    yield "tokenizer", place, json.dumps(config | declared).encode()


if __name__ == "__main__":
    seeds = [*cases(), *specs(), *webhooks(), *requests(), *replies()]
    for index, (target, place, contents) in enumerate(seeds):
        (WORK / "seeds" / target).mkdir(parents=True, exist_ok=True)
        (WORK / "seeds" / target / str(index)).write_bytes(f"{place}\n".encode() + contents)
