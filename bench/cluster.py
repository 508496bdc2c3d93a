"""The daemon's requests to Kubernetes, by the number of jobs. Start it with `bench/run cluster`.

Status 1 if anything but adding jobs costs more requests with more jobs.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from fleet import ENGINERY, MODEL, ask, processor_seconds, seconds, settle

CLUSTER = Path(__file__).parents[1] / "tests/cluster/cluster.py"
# Longer than a poll of the folder and a round of upkeep.
IDLE_SECONDS = 65
# The API server ends each of the five watches every few minutes.
RENEWALS = 5


class Rig:
    def __init__(self, folder: Path) -> None:
        self.folder, self.count = folder, 0
        hub = Path(os.environ.get("HF_HOME", Path.home() / ".cache/huggingface"))
        pods = {
            "image": "enginery",
            "volumes": {str(folder): "shared", str(hub): "shared"},
            "env": {"HF_HOME": str(hub)},
        }
        config = {
            "executor": "kubernetes",
            "state": "state",
            "store": "store",
            "source": "jobs",
            "pods": {"default": pods},
        }
        (folder / "config.yaml").write_text(json.dumps(config))
        (folder / "jobs").mkdir()
        self.start()

    def start(self) -> None:
        words = [
            ENGINERY,
            "run",
            "--config",
            f"{self.folder}/config.yaml",
            "--listen",
            "127.0.0.1:0",
            "--json",
        ]
        variables = {**os.environ, "KUBECONFIG": f"{self.folder}/cluster/daemon", "ENGINERY_LOG": "warn"}
        self.daemon = subprocess.Popen(words, stdout=subprocess.PIPE, env=variables)
        assert self.daemon.stdout
        self.url: str = json.loads(self.daemon.stdout.readline())["url"]

    def stop(self) -> None:
        self.daemon.kill()
        self.daemon.wait()

    def write(self, index: int, **keys: object) -> None:
        spec = {"model": MODEL, "validate": {"tokens": 256}, **keys}
        (self.folder / f"jobs/job-{index}.yaml").write_text(json.dumps(spec))

    def cli(self, *words: str) -> None:
        subprocess.run([ENGINERY, *words, "--url", self.url], check=True, capture_output=True)

    def cost(self, work: Callable[[], object]) -> tuple[int, float]:
        """The requests that it brings about, and its seconds."""
        log = self.folder / "cluster/audit.log"
        before, taken = log.read_text().count("\n"), seconds(work)
        # What it has made superfluous is deleted afterwards.
        time.sleep(3)
        return log.read_text().count("\n") - before, taken

    def grow(self, count: int) -> None:
        for index in range(self.count, count):
            self.write(index)
        self.count = count
        settle(self.url, count)

    def edit(self, **keys: object) -> None:
        self.write(0, **keys)
        self.cli("wait", "job-0")

    def remove(self) -> None:
        self.count -= 1
        (self.folder / f"jobs/job-{self.count}.yaml").unlink()
        ask(f"{self.url}/api/v1/jobs?fresh=true")

    def restart(self) -> None:
        self.stop()
        self.start()
        settle(self.url, self.count)

    def measure(self, count: int) -> dict[str, float]:
        added, gate = count - self.count, {"tokens": 256, "max_kl": 0.05 + count / 1e6}
        grown = self.cost(lambda: self.grow(count))
        memory = int(Path(f"/proc/{self.daemon.pid}/statm").read_text().split()[1]) * os.sysconf(
            "SC_PAGE_SIZE"
        )
        before = processor_seconds(self.daemon.pid)
        idle = self.cost(lambda: time.sleep(IDLE_SECONDS))
        busy = (processor_seconds(self.daemon.pid) - before) / (idle[1] + 3)
        status = statistics.median(seconds(lambda: self.cli("status")) for _ in range(5))
        gated = self.cost(lambda: self.edit(validate=gate))
        served = self.cost(lambda: self.edit(validate=gate, serve={"defaults": {"top_k": 5}}))
        removed, restarted = self.cost(self.remove), self.cost(self.restart)
        return {
            "requests for each job that is added": grown[0] / added,
            "requests in an idle minute": idle[0],
            "requests for an edit that builds": gated[0],
            "requests for an edit of `serve.defaults`": served[0],
            "requests for a removed job": removed[0],
            "requests for a restart": restarted[0],
            "jobs added in a second": added / grown[1],
            "that edit of `serve.defaults`, s": served[1],
            "from a restart until all are ready, s": restarted[1],
            "`enginery status`, ms": 1000 * status,
            "idle, % of a core": 100 * busy,
            "the daemon's memory, MB": memory / 1e6,
            "the database, MB": sum(file.stat().st_size for file in self.folder.glob("state/enginery.db*"))
            / 1e6,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, nargs="+", default=[100, 1000, 3000])
    counts = parser.parse_args().jobs
    path = f"{Path(ENGINERY).parent}:{os.environ['ENGINERY_TEST_KUBERNETES']}:{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as folder:
        words = [sys.executable, "-B", str(CLUSTER), f"{folder}/cluster", "--hollow"]
        with subprocess.Popen(
            words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env={**os.environ, "PATH": path}
        ) as cluster:
            assert cluster.stdout and cluster.stdout.readline()
            rig, columns = Rig(Path(folder)), []
            try:
                rig.grow(1)
                for count in counts:
                    columns.append(rig.measure(count))
                    print(count, columns[-1], file=sys.stderr)
            finally:
                rig.stop()
    print(f"| jobs | {' | '.join(f'{count:,}' for count in counts)} |\n|---|{'---|' * len(counts)}")
    for name in columns[0]:
        print(f"| {name} | {' | '.join(f'{round(column[name], 1):g}' for column in columns)} |")
    # A restart lists the objects in pages of 500.
    slack = dict.fromkeys(list(columns[0])[1:5], RENEWALS) | {
        "requests for a restart": 3 * (counts[-1] // 500 + 1)
    }
    sys.exit(any(columns[-1][name] > columns[0][name] + more for name, more in slack.items()))


if __name__ == "__main__":
    main()
