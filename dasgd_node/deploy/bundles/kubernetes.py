"""Kubernetes manifests for one peer. A run ends, so it is a Job."""

import base64
from pathlib import Path
from typing import Any

from dasgd_node.deploy.bundles.bundle import (
    CERTS,
    CONTAINER_USER,
    FINAL_EXITS,
    RUNS,
    STATE,
    STOP_SECONDS,
    TASK,
    WRITABLE,
    Bundle,
    as_yaml,
)
from dasgd_node.deploy.monitoring import ALIVE, READY
from dasgd_node.errors import InputError
from dasgd_node.topology.peers import ip_of, split_address

Manifest = dict[str, Any]
RESTARTS = 1000
# `kubectl apply` keeps a copy in an annotation of at most 256 KiB.
MAX_CONFIG_BYTES = 150_000
_POD_SECURITY = {
    "runAsNonRoot": True,
    "runAsUser": CONTAINER_USER,
    "runAsGroup": CONTAINER_USER,
    "fsGroup": CONTAINER_USER,
    "seccompProfile": {"type": "RuntimeDefault"},
}
_CONTAINER_SECURITY = {
    "allowPrivilegeEscalation": False,
    "readOnlyRootFilesystem": True,
    "capabilities": {"drop": ["ALL"]},
}


def files(bundle: Bundle) -> dict[str, str]:
    manifests = [_claim(bundle, bundle.name, "5Gi")]
    if _task_is_on_device(bundle):
        task: Manifest = {"hostPath": {"path": str(bundle.home / TASK), "type": "Directory"}}
    else:
        listed = {f"file-{place}": file for place, file in enumerate(_task_files(bundle))}
        manifests.append(_manifest(bundle, "v1", "ConfigMap", binaryData=_encoded(listed)))
        items = [
            {"key": key, "path": file.relative_to(bundle.folder / TASK).as_posix()}
            for key, file in listed.items()
        ]
        task = {"configMap": {"name": bundle.name, "items": items}}
    if _in_cluster(bundle):
        manifests.append(_service(bundle))
    written = {
        "manifests/node.yaml": as_yaml(*manifests, _job(bundle, task)),
        # Apart from the manifests, so that deleting those for a new run keeps the tally.
        "state.yaml": as_yaml(_claim(bundle, _state_claim(bundle), "1Gi")),
        "fetch.yaml": as_yaml(_fetcher(bundle)),
    }
    if bundle.has_key:
        held = _encoded({file.name: file for file in sorted((bundle.folder / CERTS).iterdir())})
        written["manifests/secret.yaml"] = as_yaml(_manifest(bundle, "v1", "Secret", data=held))
    return written


def steps(bundle: Bundle) -> dict[str, list[str]]:
    name, task, told = bundle.name, bundle.home / TASK, {}
    if _task_is_on_device(bundle):
        told["On the device, in this folder"] = [
            f"sudo mkdir -p {task} && sudo cp -rT {TASK} {task}",
            f"sudo chown -R {CONTAINER_USER} {task} && sudo chmod 700 {task}",
        ]
    label = [f"kubectl label node DEVICE {name}=here"] if _is_pinned(bundle) else []
    secret = [] if bundle.has_key else [f"kubectl create secret generic {name} --from-file={CERTS}"]
    return told | {
        f"With the image {bundle.image} in the cluster's reach, start and follow": [
            *label,
            *secret,
            "kubectl apply -f state.yaml -f manifests",
            f"kubectl logs -f job/{name}",
        ],
        "Take the model": [
            f"kubectl apply -f fetch.yaml && kubectl wait --for=condition=Ready pod/{name}-fetch",
            f"kubectl cp {name}-fetch:/{RUNS}/{bundle.peer.id} {bundle.peer.id}",
            "kubectl delete -f fetch.yaml",
        ],
    }


def _job(bundle: Bundle, task: Manifest) -> Manifest:
    volumes = {
        bundle.home / TASK: {"name": TASK, **task},
        bundle.home / CERTS: {
            "name": CERTS,
            "secret": {"secretName": bundle.name, "defaultMode": 0o440},
        },
        bundle.home / RUNS: _runs(bundle),
        bundle.home / STATE: {
            "name": STATE,
            "persistentVolumeClaim": {"claimName": _state_claim(bundle)},
        },
        Path("/tmp"): {"name": "tmp", "emptyDir": {}},
    } | {
        path: {"name": f"device-{place}", "hostPath": {"path": str(path)}}
        for place, path in enumerate(bundle.on_device)
    }
    mounts = [
        {"name": v["name"], "mountPath": str(path), "readOnly": v["name"] not in (*WRITABLE, "tmp")}
        for path, v in volumes.items()
    ]
    pod = _pod(bundle, _container(bundle) | {"volumeMounts": mounts}, list(volumes.values()))
    rules = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "FailJob", "onExitCodes": {"operator": "In", "values": list(FINAL_EXITS)}},
    ]
    spec = {
        "backoffLimit": RESTARTS,
        "podFailurePolicy": {"rules": rules},
        "template": {"metadata": {"labels": _labels(bundle)}, "spec": pod},
    }
    return _manifest(bundle, "batch/v1", "Job", spec=spec)


def _container(bundle: Bundle) -> Manifest:
    def probe(path: str, failures: int) -> Manifest:
        request = {"path": path, "port": "health"}
        return {"httpGet": request, "timeoutSeconds": 5, "failureThreshold": failures}

    health = bundle.options.health_port
    ports: list[Manifest] = [{"name": "health", "containerPort": health}]
    if bundle.peer.listen:
        ports.append({"name": "grpc", "containerPort": _port(bundle)} | _host_port(bundle))
    resources: Manifest = {"requests": {"cpu": "500m", "memory": "1Gi"}}
    return {
        "command": bundle.command(f"--health=0.0.0.0:{health}"),
        "workingDir": str(bundle.home / TASK),
        "env": [{"name": name, "value": value} for name, value in bundle.environment.items()],
        "ports": ports,
        "startupProbe": probe(ALIVE, 30),
        "livenessProbe": probe(ALIVE, 12),
        "readinessProbe": probe(READY, 3),
        "resources": resources | ({"limits": {"nvidia.com/gpu": 1}} if bundle.wants_gpu else {}),
    }


def _service(bundle: Bundle) -> Manifest:
    spec = {
        "selector": _labels(bundle),
        # A node is ready only once its neighbours have reached it.
        "publishNotReadyAddresses": True,
        "ports": [{"name": "grpc", "port": _port(bundle), "targetPort": "grpc"}],
    }
    return _manifest(bundle, "v1", "Service", spec=spec)


def _fetcher(bundle: Bundle) -> Manifest:
    """`kubectl cp` needs a running pod, and the Job's has ended."""
    mount = {"name": RUNS, "mountPath": f"/{RUNS}", "readOnly": True}
    pod = _pod(bundle, {"command": ["sleep", "3600"], "volumeMounts": [mount]}, [_runs(bundle)])
    fetcher = _manifest(bundle, "v1", "Pod", spec=pod | {"terminationGracePeriodSeconds": 0})
    return fetcher | {"metadata": {"name": f"{bundle.name}-fetch"}}


def _pod(bundle: Bundle, container: Manifest, volumes: list[Manifest]) -> Manifest:
    common = {"name": "dasgd", "image": bundle.image, "securityContext": _CONTAINER_SECURITY}
    return ({"nodeSelector": {bundle.name: "here"}} if _is_pinned(bundle) else {}) | {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": STOP_SECONDS,
        "automountServiceAccountToken": False,
        "securityContext": _POD_SECURITY,
        "containers": [common | container],
        "volumes": volumes,
    }


def _manifest(bundle: Bundle, version: str, kind: str, **body: Any) -> Manifest:
    metadata = {"name": bundle.name, "labels": _labels(bundle)}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **body}


def _labels(bundle: Bundle) -> dict[str, str]:
    return {"app.kubernetes.io/name": "dasgd", "app.kubernetes.io/instance": bundle.name}


def _claim(bundle: Bundle, name: str, size: str) -> Manifest:
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}}
    claim = _manifest(bundle, "v1", "PersistentVolumeClaim", spec=spec)
    claim["metadata"]["name"] = name
    return claim


def _state_claim(bundle: Bundle) -> str:
    """No peer's own name has a dot."""
    return f"{bundle.name}.{STATE}"


def _runs(bundle: Bundle) -> Manifest:
    return {"name": RUNS, "persistentVolumeClaim": {"claimName": bundle.name}}


def _encoded(files: dict[str, Path]) -> dict[str, str]:
    return {key: base64.b64encode(file.read_bytes()).decode() for key, file in files.items()}


def _task_files(bundle: Bundle) -> list[Path]:
    return sorted(file for file in (bundle.folder / TASK).rglob("*") if file.is_file())


def _task_is_on_device(bundle: Bundle) -> bool:
    """Data stays out of the cluster's store, where every administrator could read it."""
    sizes = (file.stat().st_size for file in _task_files(bundle))
    return bundle.holds_data or sum(sizes) > MAX_CONFIG_BYTES


def _in_cluster(bundle: Bundle) -> bool:
    return bundle.peer.listen and split_address(bundle.peer.address or "")[0] == bundle.name


def _is_pinned(bundle: Bundle) -> bool:
    dialled_on_device = bundle.peer.listen and not _in_cluster(bundle)
    return dialled_on_device or bool(bundle.on_device) or _task_is_on_device(bundle)


def _port(bundle: Bundle) -> int:
    return split_address(bundle.peer.bind or bundle.peer.address or "")[1]


def _host_port(bundle: Bundle) -> Manifest:
    """A pod has none of its device's addresses, so `bind` applies to the port on the device."""
    if _in_cluster(bundle):
        return {}
    if not (bind := bundle.declared.bind):
        return {"hostPort": _port(bundle)}
    if (ip := ip_of(bind)) is None:
        raise InputError(f"for Kubernetes, the `bind` of {bundle.peer.id} must be an IP address")
    return {"hostPort": _port(bundle)} | ({} if ip.is_unspecified else {"hostIP": str(ip)})
