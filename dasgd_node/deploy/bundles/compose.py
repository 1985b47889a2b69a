"""A Compose file for one device."""

from typing import Any

from dasgd_node.deploy.bundles.bundle import (
    CERTS,
    CONTAINER_USER,
    RUNS,
    STOP_SECONDS,
    TASK,
    WRITABLE,
    Bundle,
    as_yaml,
)
from dasgd_node.deploy.monitoring import ALIVE

# Docker cannot tell exit codes apart, so a count bounds the restarts that mend nothing.
RESTARTS = 20
# http.client, unlike urllib, ignores the proxy that Docker may put in the environment.
_PROBE = (
    "import http.client as h; c = h.HTTPConnection('{address}'); c.request('GET', '{path}'); "
    "raise SystemExit(c.getresponse().status != 200)"
)


def files(bundle: Bundle) -> dict[str, str]:
    health = f"127.0.0.1:{bundle.options.health_port + bundle.index}"
    mounts = [
        _mount(f"./{part}", bundle.home / part, part not in WRITABLE)
        for part in (TASK, CERTS, *WRITABLE)
    ]
    service: dict[str, Any] = {
        "image": _literal(bundle.image),
        "command": bundle.command(f"--health={health}"),
        "working_dir": str(bundle.home / TASK),
        "environment": bundle.environment,
        # The key is readable by its owner alone, so the container runs as that user.
        "user": f"${{DASGD_UID:-{CONTAINER_USER}}}:${{DASGD_GID:-{CONTAINER_USER}}}",
        # Addresses, `bind` and IPv6 then mean what they do outside a container.
        "network_mode": "host",
        "volumes": [*mounts, *(_mount(path, path, True) for path in bundle.on_device)],
        "healthcheck": {
            "test": ["CMD", "python", "-c", _PROBE.format(address=health, path=ALIVE)],
            "interval": "30s",
            "timeout": "10s",
            "start_period": "60s",
        },
        "restart": f"on-failure:{RESTARTS}",
        "stop_grace_period": f"{STOP_SECONDS}s",
        "init": True,
        "read_only": True,
        "tmpfs": ["/tmp"],
        "cap_drop": ["ALL"],
        "security_opt": ["no-new-privileges:true"],
    }
    if bundle.wants_gpu:
        gpus = {"driver": "nvidia", "count": "all", "capabilities": ["gpu"]}
        service["deploy"] = {"resources": {"reservations": {"devices": [gpus]}}}
    return {"compose.yaml": as_yaml({"services": {bundle.name: service}})}


def steps(bundle: Bundle) -> dict[str, list[str]]:
    return {
        f"With the image {bundle.image} on the device, run in this folder as its owner": [
            "printf 'DASGD_UID=%s\\nDASGD_GID=%s\\n' $(id -u) $(id -g) > .env"
        ],
        "Check, at the same time as the neighbours": [
            f"docker compose run --rm {bundle.name} {bundle.preflight}"
        ],
        "Start and follow": ["docker compose up -d && docker compose logs -f"],
        "Take the model": [f"cp -r {RUNS}/{bundle.peer.id} ."],
    }


def _mount(source: object, target: object, read_only: bool) -> dict[str, Any]:
    places = {"source": _literal(str(source)), "target": _literal(str(target))}
    return {"type": "bind", **places, "read_only": read_only}


def _literal(text: str) -> str:
    """Compose would fill in `$NAME` from the environment."""
    return text.replace("$", "$$")
