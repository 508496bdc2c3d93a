"""A coding agent at its defaults, against a parrot that has it run `seq 41 42`. Arguments: AGENT URL."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ARGUMENTS = {
    "codex": ["exec", "--json", "--skip-git-repo-check"],
    "claude": ["--print", "--verbose", "--output-format", "stream-json"],
    "opencode": ["run", "--format", "json"],
}


def configure(home, url, seconds):
    """Writes the settings of docs/clients.md for every agent, and returns the environment."""
    milliseconds = 1000 * seconds
    codex = f"""
model = "tiny"
model_provider = "enginery"
check_for_update_on_startup = false
analytics.enabled = false

[model_providers.enginery]
name = "Enginery"
base_url = "{url}/v1"
stream_idle_timeout_ms = {milliseconds}
"""
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1", "headerTimeout": milliseconds, "chunkTimeout": milliseconds},
        "models": {"tiny": {}},
    }
    opencode = json.dumps({"model": "enginery/tiny", "provider": {"enginery": provider}})
    for name, text in [(".codex/config.toml", codex), (".config/opencode/opencode.json", opencode)]:
        Path(home, name).parent.mkdir(parents=True)
        Path(home, name).write_text(text)
    return {
        "HOME": home,
        "PATH": f"{Path(shutil.which('node')).parent}:/usr/bin:/bin",
        # A request for any other host ends at the daemon too, which is no proxy.
        "HTTP_PROXY": url,
        "HTTPS_PROXY": url,
        "NO_PROXY": "127.0.0.1",
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": "unused",
        "ANTHROPIC_MODEL": "tiny",
        "API_TIMEOUT_MS": str(milliseconds),
        "CLAUDE_STREAM_FIRST_BYTE_TIMEOUT_MS": str(milliseconds),
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": str(milliseconds),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "OPENCODE_DISABLE_AUTOUPDATE": "1",
        "OPENCODE_DISABLE_MODELS_FETCH": "1",
    }


def run(agent, url, task, files, seconds):
    """Gives the agent a task in a folder with these files, and returns the events that it prints."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        work = Path(home, "work")
        work.mkdir()
        for name, text in files.items():
            (work / name).write_text(text)
        with tempfile.TemporaryFile("w+") as output:
            try:
                subprocess.run(
                    [Path(os.environ["ENGINERY_TEST_AGENTS"], agent), *ARGUMENTS[agent], task],
                    cwd=work,
                    env=configure(home, url, seconds),
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    timeout=seconds,
                    check=True,
                )
            finally:
                output.seek(0)
                printed = output.read()
                # The agent has shared this stream, and may have left it non-blocking.
                os.set_blocking(sys.stderr.fileno(), True)
                print(printed, file=sys.stderr)
    return [json.loads(line) for line in printed.splitlines()]


def last_answer(agent, events):
    if agent == "codex":
        items = [event["item"] for event in events if event["type"] == "item.completed"]
        return [item["text"] for item in items if item["type"] == "agent_message"][-1]
    if agent == "claude":
        return [event["result"] for event in events if event["type"] == "result"][-1]
    return [event["part"]["text"] for event in events if event["type"] == "text"][-1]


if __name__ == "__main__":
    agent, url = sys.argv[1:]
    events = run(agent, url, "Count", files={}, seconds=300)
    assert "41\\n42" in json.dumps(events)
    assert last_answer(agent, events) == "END."
