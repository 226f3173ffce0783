"""Checks what a schema cannot: that a Deployment's probes, hooks and sizes fit proxy.toml.

Usage: sidecar.py PROXY_TOML MANIFEST...
"""

import sys
import tomllib
from pathlib import Path
from typing import Any

import yaml

# In seconds, as in the stop order of docs/deployment.md.
LOAD_BALANCERS, APP_EXIT, PROXY_EXIT = 5, 10, 5


def mebibytes(size: str) -> int:
    size = size.removesuffix("B")
    return int(size[:-2]) * {"Mi": 1, "Gi": 1024}[size[-2:]]


def check(pod: dict[str, Any], config: dict[str, Any]) -> None:
    (proxy,), (app,) = pod["initContainers"], pod["containers"]
    server = config["server"]

    admin_port = int(config["admin"]["listen"].rpartition(":")[2])
    assert proxy["restartPolicy"] == "Always"
    assert proxy["startupProbe"]["httpGet"] == {"path": "/live", "port": admin_port}
    assert proxy["readinessProbe"]["httpGet"] == {"path": "/ready", "port": admin_port}

    drain = int(server["drain_timeout"].removesuffix("s"))
    sleep = app["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert proxy["lifecycle"]["preStop"]["exec"]["command"] == ["idemproxy", "drain"]
    assert sleep >= LOAD_BALANCERS + drain
    assert pod["terminationGracePeriodSeconds"] >= sleep + APP_EXIT + drain + PROXY_EXIT

    mounts = {mount["mountPath"]: mount["name"] for mount in proxy["volumeMounts"]}
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    spool = volumes[mounts[server["spool_dir"]]]["emptyDir"]
    assert mebibytes(spool["sizeLimit"]) > mebibytes(server["max_spool"])


config = tomllib.loads(Path(sys.argv[1]).read_text())
for manifest in sys.argv[2:]:
    objects = yaml.safe_load_all(Path(manifest).read_text())
    (deployment,) = (it for it in objects if it["kind"] == "Deployment")
    check(deployment["spec"]["template"]["spec"], config)
