"""A real control plane on loopback, for an IPv6-only cluster. No container runs: this plays the kubelet."""

import itertools
import json
import os
import secrets
import socket
import ssl
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

PATIENCE = 120
CONTROLLERS = "deployment,replicaset,statefulset,endpointslice,serviceaccount,disruption"


def run(*command: str | Path, stdin: str = "") -> str:
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, check=False, timeout=PATIENCE)
    assert done.returncode == 0, f"{command}: {done.stderr}"
    return done.stdout


def until(what: str, condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)


def free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [it.getsockname()[1] for it in sockets]


class Cluster:
    def __init__(self, url: str, token: str, certificate: Path) -> None:
        self.url, self.token, self.certificate = url, token, certificate
        self.namespace = "default"
        self.addresses = (f"2001:db8::{number:x}" for number in itertools.count(1))

    def call(self, method: str, path: str, body: object = None) -> Any:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": kind}
        data = None if body is None else json.dumps(body).encode()
        https = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=self.certificate))
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), https)
        with opener.open(
            urllib.request.Request(self.url + path, data, headers, method=method), timeout=30
        ) as it:
            return json.load(it)

    def path(self, resource: str, group: str = "") -> str:
        return f"{f'/apis/{group}/v1' if group else '/api/v1'}/namespaces/{self.namespace}/{resource}"

    def get(self, resource: str, group: str = "") -> Any:
        return self.call("GET", self.path(resource, group))

    def is_up(self) -> bool:
        with suppress(OSError):
            return bool(self.call("GET", "/api/v1/namespaces/default"))
        return False

    def enter(self, namespace: str) -> None:
        """Goes on in a new namespace, which admits only pods of the restricted level."""
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        self.call("POST", "/api/v1/namespaces", {"metadata": {"name": namespace, "labels": labels}})
        run("kubectl", "config", "set-context", "--current", "--namespace", namespace)
        self.namespace = namespace
        until("the service account", lambda: self.get("serviceaccounts")["items"])

    def step(self) -> None:
        """Starts or ends one pod, so that a rollout passes through each of its states."""
        for pod in self.get("pods")["items"]:
            metadata = pod["metadata"]
            path = self.path(f"pods/{metadata['name']}")
            if "deletionTimestamp" in metadata:
                self.call("DELETE", path, {"gracePeriodSeconds": 0})
                return
            if "podIP" not in pod["status"]:
                binding = {"metadata": {"name": metadata["name"]}, "target": {"name": "node"}}
                self.call("POST", f"{path}/binding", binding)
                ip, ready = next(self.addresses), [{"type": "Ready", "status": "True"}]
                status = {"phase": "Running", "podIP": ip, "podIPs": [{"ip": ip}], "conditions": ready}
                self.call("PATCH", f"{path}/status", {"status": status})
                return

    def endpoints(self, service: str) -> dict[str, int | None]:
        """The port to which the Service sends, for the address of each ready pod."""
        selector = f"labelSelector=kubernetes.io/service-name={service}"
        return {
            endpoint["addresses"][0]: part["ports"][0]["port"] if part["ports"] else None
            for part in self.get(f"endpointslices?{selector}", "discovery.k8s.io")["items"]
            for endpoint in part["endpoints"] or []
            if endpoint["conditions"]["ready"]
        }


@contextmanager
def server(folder: Path, program: str, **flags: object) -> Iterator[None]:
    log = folder / f"{program}.log"
    command = [program, *(f"--{name.replace('_', '-')}={value}" for name, value in flags.items())]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            yield
        except Exception:
            print(f"-- {program}", *log.read_text().splitlines()[-8:], sep="\n", file=sys.stderr)
            raise
        finally:
            process.kill()


@contextmanager
def start(folder: Path) -> Iterator[Cluster]:
    """Also points kubectl and helm at the cluster, and away from the user's own."""
    client, peer, port = free_ports(3)
    etcd, peers = f"http://127.0.0.1:{client}", f"http://127.0.0.1:{peer}"
    key, tokens, config = folder / "accounts.key", folder / "tokens.csv", folder / "kubeconfig"
    cluster = Cluster(f"https://127.0.0.1:{port}", secrets.token_hex(), folder / "apiserver.crt")
    run("openssl", "genrsa", "-out", key, "2048")
    tokens.write_text(f"{cluster.token},check,check,system:masters\n")
    access = {"server": cluster.url, "certificate-authority": str(cluster.certificate)}
    contents = {
        "clusters": [{"name": "check", "cluster": access}],
        "users": [{"name": "check", "user": {"token": cluster.token}}],
        "contexts": [{"name": "check", "context": {"cluster": "check", "user": "check"}}],
        "current-context": "check",
    }
    config.write_text(json.dumps(contents))
    for name in [name for name in os.environ if name.startswith("HELM_")]:
        del os.environ[name]
    homes = ["KUBECACHEDIR", "HELM_CACHE_HOME", "HELM_CONFIG_HOME", "HELM_DATA_HOME"]
    os.environ.update({name: str(folder / name) for name in homes}, KUBECONFIG=str(config))

    with (
        server(
            folder,
            "etcd",
            data_dir=folder / "etcd",
            listen_client_urls=etcd,
            advertise_client_urls=etcd,
            listen_peer_urls=peers,
            initial_advertise_peer_urls=peers,
            initial_cluster=f"default={peers}",
        ),
        server(
            folder,
            "kube-apiserver",
            etcd_servers=etcd,
            bind_address="127.0.0.1",
            advertise_address="::1",
            endpoint_reconciler_type="none",
            secure_port=port,
            cert_dir=folder,
            token_auth_file=tokens,
            authorization_mode="RBAC",
            service_account_issuer=cluster.url,
            service_account_key_file=key,
            service_account_signing_key_file=key,
            service_cluster_ip_range="2001:db8:1::/112",
        ),
    ):
        until("the API server", cluster.is_up)
        cluster.call("POST", "/api/v1/nodes", {"metadata": {"name": "node"}})
        flags = {"kubeconfig": config, "controllers": CONTROLLERS, "secure_port": 0, "leader_elect": "false"}
        with server(folder, "kube-controller-manager", **flags):
            yield cluster
