"""The chart, rendered or installed, and a real Kubernetes control plane to install it in."""

import base64
import json
import os
import secrets
import subprocess
import time
from contextlib import ExitStack, contextmanager

import yaml

from histoaudit.core.authority import Authority
from tests.support.needs import ROOT, program
from tests.support.servers import free_port, running, wait_for

CHART = ROOT / "helm"
COMPONENT = "app.kubernetes.io/component"
CPU_VALUES = yaml.safe_load((CHART / "values-cpu.yaml").read_text())
EXTERNAL_S3 = {"s3": {"endpoint": "https://s3.example.org", "prefix": "a/b", "existingSecret": "own"}}
EXTERNAL_PREFECT = {"prefect": {"apiUrl": "http://prefect.example.org:4300/api", "existingSecret": "own"}}
EXTERNAL_POSTGRESQL = {"postgresql": {"host": "db.example.org", "port": 6432, "existingSecret": "own"}}
CONTROLLERS = (
    "deployment-controller,replicaset-controller,statefulset-controller,job-controller,disruption-controller,"
    "root-ca-certificate-publisher-controller,persistentvolume-binder-controller"
)


def helm(*arguments, values=None, kubeconfig=None):
    """Never with the developer's own cluster."""
    command = [program("helm"), *map(str, arguments), *(["--values", "-"] if values else [])]
    env = {"PATH": os.environ["PATH"], "KUBECONFIG": str(kubeconfig or os.devnull), "HELM_QPS": "500"}
    env |= {"KUBECACHEDIR": str(kubeconfig.with_name("cache"))} if kubeconfig else {}
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True, env=env, timeout=300)


def render(values=None, release="audit"):
    done = helm("template", release, CHART, values=values)
    assert done.returncode == 0, done.stderr
    return [each for each in yaml.load_all(done.stdout, yaml.CSafeLoader) if each]


def by_component(objects, kind=None):
    return {each["metadata"]["labels"][COMPONENT]: each for each in objects if kind in (None, each["kind"])}


def eventually(find, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (found := find()):
        assert time.monotonic() < deadline, f"{find} stayed false"
        time.sleep(0.5)
    return found


class Cluster:
    def __init__(self, kubeconfig, port):
        self.kubeconfig, self.port = kubeconfig, port

    def run(self, *arguments, given=None):
        options = ["--kubeconfig", self.kubeconfig, "--cache-dir", self.kubeconfig.with_name("cache")]
        command = [program("kubectl"), *options, *arguments]
        return subprocess.run(command, input=json.dumps(given), capture_output=True, text=True, env={}, timeout=60)

    def kubectl(self, *arguments, given=None):
        done = self.run(*arguments, given=given)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def create(self, kind, metadata, **fields):
        self.kubectl("create", "-f", "-", given={"apiVersion": "v1", "kind": kind, "metadata": metadata, **fields})

    def add_node(self, name, gpus=0):
        """No kubelet stands behind it, so its pods are scheduled and stay pending."""
        room = {"cpu": "256", "memory": "1Ti", "pods": "250", "nvidia.com/gpu": str(gpus)}
        status = {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]}
        taints = [{"key": "nvidia.com/gpu", "effect": "NoSchedule"}] if gpus else []
        self.create("Node", {"name": name}, spec={"taints": taints}, status=status)
        self.kubectl("taint", "node", name, "node.kubernetes.io/not-ready-")

    def add_volume(self):
        name = f"volume-{secrets.token_hex(4)}"
        spec = {"capacity": {"storage": "1Ti"}, "accessModes": ["ReadWriteOnce"]}
        self.create("PersistentVolume", {"name": name}, spec=spec | {"csi": {"driver": "none", "volumeHandle": name}})


class Release:
    """In a namespace of its own that enforces, and warns of, the `restricted` pod standard."""

    name = "audit"

    def __init__(self, cluster):
        self.cluster, self.namespace = cluster, f"test-{secrets.token_hex(4)}"
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        cluster.create("Namespace", {"name": self.namespace, "labels": labels})

    def helm(self, verb, *arguments, values=None):
        scope = ["--namespace", self.namespace]
        return helm(verb, self.name, *arguments, *scope, values=values, kubeconfig=self.cluster.kubeconfig)

    def apply(self, verb, values=None):
        """`verb` is install or upgrade. Helm passes the server's warnings on, but exits with 0."""
        done = self.helm(verb, CHART, values=values)
        assert (done.returncode, done.stderr) == (0, ""), done.stderr

    def kubectl(self, *arguments, given=None):
        return self.cluster.kubectl("--namespace", self.namespace, *arguments, given=given)

    def get(self, kinds, *name):
        found = json.loads(self.kubectl("get", kinds, *name, "--output", "json"))
        return found if name else found["items"]

    def secret(self, name):
        return {key: base64.b64decode(value) for key, value in self.get("secret", name).get("data", {}).items()}

    def add_claim(self, name):
        spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
        self.cluster.create("PersistentVolumeClaim", {"name": name, "namespace": self.namespace}, spec=spec)
        return {"persistentVolumeClaim": {"claimName": name}}

    def pods(self):
        """The newest of each component."""
        return by_component(sorted(self.get("pods"), key=lambda pod: pod["metadata"]["creationTimestamp"]))


@contextmanager
def control_plane(folder):
    """With the nodes `cpu` and `gpu`."""
    Authority.create(folder / "authority").issue_service(tls := folder / "tls")
    token, port, kubeconfig = secrets.token_hex(16), free_port(), folder / "kubeconfig"
    (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
    server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(tls / "ca.crt")}
    config = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    kubeconfig.touch(0o600)
    kubeconfig.write_text(json.dumps(config))
    clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    alone = {"kubeconfig": kubeconfig, "secure-port": 0, "leader-elect": "false", "kube-api-qps": 500}
    options = {
        "etcd": {
            "data-dir": folder / "etcd",
            "listen-client-urls": clients,
            "advertise-client-urls": clients,
            "listen-peer-urls": peers,
            "initial-advertise-peer-urls": peers,
            "initial-cluster": f"default={peers}",
        },
        "kube-apiserver": {
            "etcd-servers": clients,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "secure-port": port,
            "endpoint-reconciler-type": "none",
            "tls-cert-file": tls / "tls.crt",
            "tls-private-key-file": tls / "tls.key",
            "token-auth-file": folder / "tokens",
            "authorization-mode": "RBAC",
            "service-account-key-file": tls / "tls.crt",
            "service-account-signing-key-file": tls / "tls.key",
            "service-account-issuer": server["server"],
            "service-cluster-ip-range": "10.96.0.0/24",
        },
        "kube-controller-manager": alone
        | {"root-ca-file": tls / "ca.crt", "flex-volume-plugin-dir": folder / "flex", "controllers": CONTROLLERS},
        "kube-scheduler": alone,
    }
    cluster = Cluster(kubeconfig, port)
    with ExitStack() as stack:
        for name, flags in options.items():
            command, log = [program(name), *(f"--{k}={v}" for k, v in flags.items())], folder / f"{name}.log"
            process = stack.enter_context(running(command, {}, log))
            stack.callback(process.kill)  # nothing of it is kept, and a tidy end takes seconds
            if name == "kube-apiserver":
                wait_for(lambda: time.sleep(1) or not cluster.run("get", "--raw", "/readyz").returncode, process, log)
        cluster.add_node("cpu")
        cluster.add_node("gpu", gpus=32)
        yield cluster
