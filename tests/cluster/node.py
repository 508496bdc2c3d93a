"""Stands in for kubelets and for the controller of LeaderWorkerSets.

A pod's command runs as a local process, with a loopback address of its own. Its emptyDirs and ConfigMaps are
folders, and a claim is the host's own path. An image with `missing` in its name cannot be pulled.
"""

import base64
import copy
import itertools
import os
import re
import shutil
import signal
import socket
import subprocess
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler
from pathlib import Path

# Clusters that run side by side must not share one.
ADDRESSES = (
    f"127.{os.getpid() // 256 % 250 + 1}.{os.getpid() % 256}.{n % 250 + 1}" for n in itertools.count()
)
# Proxies and certificates are the node's. The rest must come through the pod's spec.
INHERITED = {name: value for name, value in os.environ.items() if re.search("proxy|cert", name, re.I)}
PODS = {}


def anonymous_bytes(session):
    total = 0
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, TypeError):
            if os.getsid(int(folder.name)) == session:
                total += int(re.search(r"RssAnon:\s*(\d+)", (folder / "status").read_text())[1]) << 10
    return total


def quantity(text):
    return int(text[:-2]) << {"Mi": 20, "Gi": 30}[text[-2:]]


class Pod(threading.Thread):
    def __init__(self, api, pod, folder, hollow):
        super().__init__(daemon=True)
        self.api, self.pod, self.container = api, pod, pod["spec"]["containers"][0]
        self.namespace = f"/api/v1/namespaces/{pod['metadata']['namespace']}"
        self.path = f"{self.namespace}/pods/{pod['metadata']['name']}"
        self.folder, self.address = folder / pod["metadata"]["uid"], next(ADDRESSES)
        self.is_hollow = hollow and pod["spec"]["restartPolicy"] == "Always"
        self.leaving, self.lines, self.process, self.is_talking = threading.Event(), [], None, True
        self.restarts, self.last = 0, {}

    def tell(self, phase, state, ready=False):
        own = {key: self.container[key] for key in ("name", "image")} | {"imageID": "", "ready": ready}
        own |= {"state": state, "lastState": self.last, "restartCount": self.restarts}
        status = {"phase": phase, "podIP": self.address, "containerStatuses": [own]}
        status["conditions"] = [{"type": "Ready", "status": str(ready)}]
        self.api.ask("PATCH", f"{self.path}/status", {"status": status})

    def command(self):
        places = {"/dev/termination-log": self.folder / "last-words", "0.0.0.0": self.address}
        volumes = {volume["name"]: volume for volume in self.pod["spec"]["volumes"]}
        for mount in self.container["volumeMounts"]:
            volume, folder = volumes[mount["name"]], self.folder / mount["name"]
            if "persistentVolumeClaim" not in volume:
                folder.mkdir(parents=True, exist_ok=True)
                places[mount["mountPath"]] = folder
            if "configMap" in volume:
                found = self.api.ask("GET", f"{self.namespace}/configmaps/{volume['configMap']['name']}")
                for name, text in found["data"].items():
                    (folder / name).write_text(text)
        env = {}

        def placed(text):
            text = re.sub(r"\$\((\w+)\)", lambda found: env.get(found[1], found[0]), text)
            return re.sub(f"^({'|'.join(places)})", lambda found: str(places[found[0]]), text)

        for source in self.container["envFrom"]:
            secret = self.api.ask("GET", f"{self.namespace}/secrets/{source['secretRef']['name']}")
            env |= {name: base64.b64decode(value).decode() for name, value in secret.get("data", {}).items()}
        for variable in self.container["env"]:
            env[variable["name"]] = placed(variable["value"])
        words = [placed(word) for word in self.container["command"] + self.container["args"]]
        return words, INHERITED | {"PATH": os.environ["PATH"]} | env

    def is_ready(self):
        if "readinessProbe" not in self.container:
            return True
        with (
            suppress(OSError),
            socket.create_connection((self.address, self.container["ports"][0]["containerPort"])) as own,
        ):
            own.sendall(
                f"GET {self.container['readinessProbe']['httpGet']['path']} HTTP/1.0\r\n\r\n".encode()
            )
            return b" 200 " in own.recv(100)
        return False

    def listen(self, output):
        for line in output:
            self.lines.append(f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%f}000Z ".encode() + line)
        self.is_talking = False

    def run_once(self):
        words, env = self.command()
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self.process = process = subprocess.Popen(words, env=env, start_new_session=True, **streams)
        self.is_talking, self.lines = True, []
        listener = threading.Thread(target=self.listen, args=[process.stdout], daemon=True)
        listener.start()
        # For a test that kills it.
        self.api.ask("PATCH", self.path, {"metadata": {"annotations": {"process": str(process.pid)}}})
        was_ready, reason, deadline = None, "Error", None
        limit = self.container["resources"]["limits"].get("memory")
        while process.poll() is None:
            if limit and anonymous_bytes(process.pid) > quantity(limit):
                reason = "OOMKilled"
                process.kill()
            elif self.leaving.is_set() and not deadline:
                deadline = time.monotonic() + self.pod["spec"]["terminationGracePeriodSeconds"]
                process.terminate()
            elif deadline and time.monotonic() > deadline:
                process.kill()
            elif not was_ready and (ready := self.is_ready()) != was_ready:
                self.tell("Running", {"running": {}}, was_ready := ready)
            time.sleep(0.3 if was_ready and "readinessProbe" in self.container else 0.05)
        listener.join()
        code = process.returncode if process.returncode >= 0 else 128 - process.returncode
        words = self.folder / "last-words"
        message = words.read_text() if words.exists() else ""
        words.unlink(missing_ok=True)
        return {
            "terminated": {"exitCode": code, "reason": reason if code else "Completed", "message": message}
        }

    def run(self):
        if "missing" in self.container["image"]:
            self.tell("Pending", {"waiting": {"reason": "ErrImagePull", "message": "manifest unknown"}})
        elif self.is_hollow:
            self.tell("Running", {"running": {}}, ready=True)
        else:
            ended = self.run_once()
            while self.pod["spec"]["restartPolicy"] == "Always" and not self.leaving.is_set():
                self.last = ended
                self.tell("Running", {"waiting": {"reason": "CrashLoopBackOff"}})
                if not self.leaving.wait(2):
                    self.restarts += 1
                    ended = self.run_once()
            self.tell("Failed" if ended["terminated"]["exitCode"] else "Succeeded", ended)
        shutil.rmtree(self.folder, ignore_errors=True)
        self.leaving.wait()
        only = {"uid": self.pod["metadata"]["uid"]}
        self.api.ask("DELETE", self.path, {"gracePeriodSeconds": 0, "preconditions": only})


class Logs(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        pod = next(
            pod
            for pod in reversed(list(PODS.values()))
            if pod.pod["metadata"]["name"] == self.path.split("/")[3]
        )
        self.send_response(200)
        self.end_headers()
        sent, goes_on = 0, True
        with suppress(OSError):
            while goes_on:
                goes_on = pod.is_talking and "follow=true" in self.path
                for line in pod.lines[sent:]:
                    self.wfile.write(line if "timestamps=true" in self.path else line.split(b" ", 1)[1])
                    sent += 1
                time.sleep(0.05)


def run_pods(api, folder, hollow):
    for event, pod in api.watch("/api/v1/pods"):
        uid = pod["metadata"]["uid"]
        if "nodeName" in pod["spec"] and uid not in PODS:
            PODS[uid] = Pod(api, pod, folder, hollow)
            PODS[uid].start()
        if uid in PODS and (event == "DELETED" or "deletionTimestamp" in pod["metadata"]):
            PODS[uid].leaving.set()


def run_sets(api):
    for event, own in api.watch("/apis/leaderworkerset.x-k8s.io/v1/leaderworkersets"):
        meta, group = own["metadata"], own["spec"]["leaderWorkerTemplate"]
        owner = {key: own[key] for key in ("apiVersion", "kind")} | {
            key: meta[key] for key in ("name", "uid")
        }
        for replica, rank in itertools.product(
            range(own["spec"]["replicas"] * (event == "ADDED")), range(group["size"])
        ):
            pod, leader = (
                copy.deepcopy(group["workerTemplate" if rank else "leaderTemplate"]),
                f"{meta['name']}-{replica}",
            )
            pod["metadata"] |= {"name": f"{leader}-{rank}" if rank else leader, "ownerReferences": [owner]}
            told = {
                "LWS_WORKER_INDEX": str(rank),
                "LWS_LEADER_ADDRESS": f"{leader}.{meta['name']}.{meta['namespace']}",
            }
            pod["spec"]["containers"][0]["env"] += [
                {"name": name, "value": value} for name, value in told.items()
            ]
            api.ask("POST", f"/api/v1/namespaces/{meta['namespace']}/pods", pod)


def end_all():
    for pod in list(PODS.values()):
        pod.leaving.set()
        if pod.process:
            pod.process.send_signal(signal.SIGKILL)
