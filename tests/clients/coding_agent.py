"""A coding agent at its defaults, against a parrot that has it run `seq 41 42`. Arguments: AGENT URL."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

agent, url = sys.argv[1:]
CODEX_CONFIG = f"""
model = "tiny"
model_provider = "enginery"
check_for_update_on_startup = false
analytics.enabled = false

[model_providers.enginery]
name = "Enginery"
base_url = "{url}/v1"
"""
ARGUMENTS = {
    "codex": ["exec", "--json", "--skip-git-repo-check", "Count"],
    "claude": ["--print", "--verbose", "--output-format", "stream-json", "Count"],
}

programs = os.environ["ENGINERY_TEST_AGENTS"]
node = Path(shutil.which("node", path=f"{programs}:{os.environ['PATH']}"))
with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
    Path(home, ".codex").mkdir()
    Path(home, ".codex/config.toml").write_text(CODEX_CONFIG)
    Path(home, "work").mkdir()
    variables = {
        "HOME": home,
        "PATH": f"{node.parent}:/usr/bin:/bin",
        # A request for any other host ends at the daemon too, which is no proxy.
        "HTTPS_PROXY": url,
        "NO_PROXY": "127.0.0.1",
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": "unused",
        "ANTHROPIC_MODEL": "tiny",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    ran = subprocess.run(
        [Path(programs, agent), *ARGUMENTS[agent]],
        cwd=Path(home, "work"),
        env=variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
assert ran.returncode == 0 and "41\\n42" in ran.stdout and '"END."' in ran.stdout, ran.stdout + ran.stderr
