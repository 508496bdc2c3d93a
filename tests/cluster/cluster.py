"""A real control plane on loopback, with the shipped RBAC, and nodes that node.py stands in for.

python3 cluster.py FOLDER [--hollow]

FOLDER gets the kubeconfigs `admin` and `daemon`, and `audit.log` with the daemon's requests. It prints a line
once all is ready, and ends with its standard input. `enginery` and Kubernetes' programs come from the PATH.
With --hollow, replicas are called ready and not run.
"""

import json
import os
import secrets
import socket
import ssl
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from http.server import ThreadingHTTPServer
from pathlib import Path

import node
from api import Api

FOLDER = Path(sys.argv[1]).absolute()
RBAC = Path(__file__).absolute().parents[2] / "deploy/kubernetes/rbac.yaml"
SPACE = "/api/v1/namespaces/enginery"
CONTROLLERS = (
    "deployment,replicaset,job,garbagecollector,serviceaccount,persistentvolume-binder,resourcequota"
)
SERVERS = {}
SETS = {
    "metadata": {
        "name": "leaderworkersets.leaderworkerset.x-k8s.io",
        "annotations": {"api-approved.kubernetes.io": "unapproved"},
    },
    "spec": {
        "group": "leaderworkerset.x-k8s.io",
        "scope": "Namespaced",
        "names": {"kind": "LeaderWorkerSet", "plural": "leaderworkersets"},
        "versions": [
            {
                "name": "v1",
                "served": True,
                "storage": True,
                "schema": {
                    "openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
                },
            }
        ],
    },
}


def free_ports(count):
    """From below the range that the kernel hands out, and apart from those of a cluster beside this one."""
    ports, port = [], 20_000 + os.getpid() % 4000 * count
    while len(ports) < count:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.append(port)
        port += 1
    return ports


def start(stack, program, flags):
    log = stack.enter_context((FOLDER / f"{program}.log").open("w"))
    words = [program, *(f"--{name}={value}" for name, value in flags.items())]
    process = subprocess.Popen(words, cwd=FOLDER, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    SERVERS[program] = process
    stack.callback(process.wait)
    stack.callback(process.kill)


def until(is_done):
    deadline = time.monotonic() + 120
    while True:
        try:
            if is_done():
                return
        except OSError:
            pass
        for program, process in SERVERS.items():
            assert process.poll() is None, (FOLDER / f"{program}.log").read_text()[-3000:]
        assert time.monotonic() < deadline
        time.sleep(0.2)


def kubeconfig(name, url, token):
    config = {
        "clusters": [
            {"name": "c", "cluster": {"server": url, "certificate-authority": str(FOLDER / "ca.pem")}}
        ],
        "users": [{"name": "u", "user": {"token": token}}],
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u", "namespace": "enginery"}}],
    }
    (FOLDER / name).write_text(
        json.dumps({"apiVersion": "v1", "kind": "Config", "current-context": "c", **config})
    )


def certificates():
    new = "openssl req -x509 -nodes -days 2 -newkey rsa:2048"
    leaf = "-CA ca.pem -CAkey ca.key -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:false"
    for more in (
        "-subj /CN=ca -keyout ca.key -out ca.pem",
        f"-subj /CN=api -keyout key.pem -out cert.pem {leaf}",
    ):
        subprocess.run(f"{new} {more}".split(), cwd=FOLDER, check=True, capture_output=True)


def control_plane(stack):
    (client, peer, port), token = free_ports(3), secrets.token_hex()
    url, etcd, peers = f"https://127.0.0.1:{port}", f"http://127.0.0.1:{client}", f"http://127.0.0.1:{peer}"
    (FOLDER / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    rule = {"level": "Metadata", "users": ["system:serviceaccount:enginery:enginery"]}
    policy = {"omitStages": ["ResponseStarted", "ResponseComplete"], "rules": [rule]}
    (FOLDER / "audit.json").write_text(
        json.dumps({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", **policy})
    )
    urls = {"listen-client-urls": etcd, "advertise-client-urls": etcd, "listen-peer-urls": peers}
    start(stack, "etcd", {"data-dir": "etcd", **urls})
    flags = {
        **{
            "etcd-servers": etcd,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "secure-port": port,
        },
        **{"tls-cert-file": "cert.pem", "tls-private-key-file": "key.pem", "token-auth-file": "tokens.csv"},
        **{"service-account-key-file": "ca.key", "service-account-signing-key-file": "ca.key"},
        **{"service-account-issuer": url, "service-cluster-ip-range": "10.0.0.0/16"},
        **{"authorization-mode": "RBAC", "endpoint-reconciler-type": "none"},
        "enable-admission-plugins": "OwnerReferencesPermissionEnforcement",
        "disable-admission-plugins": "TaintNodesByCondition",
        **{"audit-policy-file": "audit.json", "audit-log-path": "audit.log"},
    }
    start(stack, "kube-apiserver", flags)
    api = Api(url, token, FOLDER / "ca.pem")
    until(lambda: api.open("GET", "/readyz"))
    kubeconfig("admin", url, token)
    api.ask("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", SETS)
    until(lambda: api.ask("GET", "/apis/leaderworkerset.x-k8s.io/v1/leaderworkersets"))
    common = {
        "kubeconfig": "admin",
        "leader-elect": "false",
        "secure-port": 0,
        "kube-api-qps": 500,
        "kube-api-burst": 500,
    }
    start(stack, "kube-controller-manager", {**common, "controllers": CONTROLLERS})
    start(stack, "kube-scheduler", common)
    return api


def namespace(api):
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    api.ask("POST", "/api/v1/namespaces", {"metadata": {"name": "enginery", "labels": labels}})
    words = ["kubectl", "--kubeconfig=admin", "--cache-dir=kubectl", "apply", "--filename", RBAC]
    subprocess.run(words, cwd=FOLDER, check=True, stdout=subprocess.DEVNULL)
    asked = {"spec": {"expirationSeconds": 86400}}
    kubeconfig(
        "daemon",
        api.url,
        api.ask("POST", f"{SPACE}/serviceaccounts/enginery/token", asked)["status"]["token"],
    )
    shared, size = {"accessModes": ["ReadWriteMany"]}, {"storage": "1Ti"}
    volume = {**shared, "capacity": size, "hostPath": {"path": "/"}}
    api.ask("POST", "/api/v1/persistentvolumes", {"metadata": {"name": "shared"}, "spec": volume})
    claim = {**shared, "resources": {"requests": size}}
    api.ask("POST", f"{SPACE}/persistentvolumeclaims", {"metadata": {"name": "shared"}, "spec": claim})
    until(lambda: api.ask("GET", f"{SPACE}/serviceaccounts/default"))
    until(lambda: api.ask("GET", f"{SPACE}/persistentvolumeclaims/shared")["status"]["phase"] == "Bound")


def nodes(api):
    """One without devices, and two tainted ones with two each."""
    logs, context = ThreadingHTTPServer(("127.0.0.1", 0), node.Logs), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(FOLDER / "cert.pem", FOLDER / "key.pem")
    logs.socket = context.wrap_socket(logs.socket, server_side=True)
    for name, pool in (("plain", "cpu"), ("first", "gpu"), ("second", "gpu")):
        room = {"cpu": "100000", "memory": "100Ti", "ephemeral-storage": "100Ti", "pods": "20000"}
        status = {
            "capacity": room | {"nvidia.com/gpu": "2" if pool == "gpu" else "0"},
            "conditions": [{"type": "Ready", "status": "True"}],
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": logs.server_port}},
        }
        spec = {"taints": [{"key": "gpu", "effect": "NoSchedule"}] * (pool == "gpu")}
        api.ask(
            "POST",
            "/api/v1/nodes",
            {"metadata": {"name": name, "labels": {"pool": pool}}, "spec": spec, "status": status},
        )
    for work, *arguments in (
        (logs.serve_forever,),
        (node.run_pods, api, FOLDER / "pods", "--hollow" in sys.argv),
        (node.run_sets, api),
    ):
        threading.Thread(target=work, args=arguments, daemon=True).start()


with ExitStack() as stack:
    FOLDER.mkdir(parents=True, exist_ok=True)
    certificates()
    api = control_plane(stack)
    stack.callback(node.end_all)
    namespace(api)
    nodes(api)
    print("ready", flush=True)
    sys.stdin.read()
    # The servers go away under the threads.
    threading.excepthook = lambda _: None
