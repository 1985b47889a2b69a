"""What systemd, Compose and Kubernetes would start, read from the generated files alone."""

import base64
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

import yaml

IMAGE_PATH = f"{Path(sys.executable).parent}:/usr/bin:/bin"


@dataclass
class Start:
    command: list[str]
    folder: str
    environment: dict[str, str]
    # (source, target, read-only)
    mounts: list[tuple[Path, str, bool]]
    # The service or container, for its probes.
    spec: dict | None = None


def unit_of(bundle):
    (file,) = bundle.glob("*.service")
    lines = file.read_text().splitlines()
    return dict(line.split("=", 1) for line in lines if "=" in line and line[0] != "#")


def systemd(bundle):
    unit = unit_of(bundle)
    folder = unit["WorkingDirectory"]
    mounts = [
        (bundle, str(Path(folder).parent), True),
        *((bundle / Path(path).name, path, False) for path in unit["ReadWritePaths"].split()),
    ]
    variables = dict(pair.split("=", 1) for pair in shlex.split(unit["Environment"]))
    return Start(shlex.split(unit["ExecStart"]), folder, variables, mounts)


def compose(bundle):
    (service,) = yaml.safe_load((bundle / "compose.yaml").read_text())["services"].values()
    mounts = [(bundle / v["source"], v["target"], v["read_only"]) for v in service["volumes"]]
    variables = service["environment"] | {"PATH": IMAGE_PATH}
    return Start(service["command"], service["working_dir"], variables, mounts, service)


def manifests_of(bundle):
    """By kind."""
    files = sorted((bundle / "manifests").iterdir())
    return {item["kind"]: item for file in files for item in yaml.safe_load_all(file.read_text())}


def kubernetes(bundle):
    manifests = manifests_of(bundle)
    pod = manifests["Job"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    sources = {volume["name"]: _volume(volume, manifests, bundle) for volume in pod["volumes"]}
    mounts = [
        (sources[mount["name"]], mount["mountPath"], mount["readOnly"])
        for mount in container["volumeMounts"]
        if sources[mount["name"]]
    ]
    variables = {item["name"]: item["value"] for item in container["env"]} | {"PATH": IMAGE_PATH}
    return Start(container["command"], container["workingDir"], variables, mounts, container)


def _volume(volume, manifests, bundle):
    if "persistentVolumeClaim" in volume:
        state = yaml.safe_load((bundle / "state.yaml").read_text())
        claims = {"runs": manifests["PersistentVolumeClaim"], "state": state}
        folders = {claim["metadata"]["name"]: folder for folder, claim in claims.items()}
        return bundle / folders[volume["persistentVolumeClaim"]["claimName"]]
    if "hostPath" in volume:
        return bundle / Path(volume["hostPath"]["path"]).relative_to(f"/srv/dasgd/{bundle.name}")
    if "secret" in volume:
        assert volume["secret"]["secretName"] == manifests["Secret"]["metadata"]["name"]
        files = manifests["Secret"]["data"]
    elif "configMap" in volume:
        assert volume["configMap"]["name"] == manifests["ConfigMap"]["metadata"]["name"]
        held = manifests["ConfigMap"]["binaryData"]
        files = {item["path"]: held[item["key"]] for item in volume["configMap"]["items"]}
    else:
        return None
    folder = bundle / "projected" / volume["name"]
    for name, encoded in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(base64.b64decode(encoded))
    return folder
