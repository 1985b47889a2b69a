"""A systemd unit for one device."""

import shlex

from dasgd_node.deploy.bundles.bundle import FINAL_EXITS, RUNS, STOP_SECONDS, TASK, WRITABLE, Bundle

_UNIT = """\
[Unit]
Description=dasgd node {id}
Wants=network-online.target
# A certificate is not valid to a device whose clock is still in the past.
After=network-online.target time-sync.target
StartLimitIntervalSec=0

[Service]
Type=exec
User=dasgd
WorkingDirectory={task}
Environment={environment}
{load_driver}ExecStart=/usr/bin/env {command}

# The same command resumes. A finished node exits 0 and stays down.
Restart=on-failure
RestartSec=5
RestartPreventExitStatus={final}
# On SIGTERM the node saves and exits 130. Unless systemd sent it, the node comes back.
SuccessExitStatus=130
RestartForceExitStatus=130 SIGTERM
KillMode=mixed
TimeoutStopSec={stop}

ProtectSystem=strict
ReadWritePaths={writable}
ProtectHome=read-only
PrivateTmp=yes
PrivateDevices={no_gpu}
UMask=0027
NoNewPrivileges=yes
CapabilityBoundingSet=
ProtectControlGroups=yes
ProtectHostname=yes
ProtectKernelLogs=yes
ProtectKernelModules=yes
ProtectKernelTunables=yes
ProtectProc=invisible
RestrictAddressFamilies=AF_INET AF_INET6 AF_UNIX AF_NETLINK
RestrictNamespaces=yes
RestrictRealtime=yes
RestrictSUIDSGID=yes
LockPersonality=yes
# MemoryDenyWriteExecute is left out, because torch compiles kernels as it runs.
SystemCallArchitectures=native
SystemCallFilter=@system-service
SystemCallErrorNumber=EPERM

[Install]
WantedBy=multi-user.target
"""
_LOAD_DRIVER = """\
# After a boot, CUDA has a setuid helper load NVIDIA's driver, which NoNewPrivileges forbids.
# These do it outside the sandbox, and are passed over where they are not installed.
ExecStartPre=-+/usr/bin/nvidia-smi --list-gpus
ExecStartPre=-+/usr/bin/nvidia-modprobe --unified-memory --create-nvidia-device-file=0
"""


def files(bundle: Bundle) -> dict[str, str]:
    on_cpu = bundle.peer.device == "cpu"
    unit = _UNIT.format(
        id=bundle.peer.id,
        task=bundle.home / TASK,
        writable=" ".join(str(bundle.home / part) for part in WRITABLE),
        environment=" ".join(map(_quoted, _variables(bundle))),
        # Beyond ids and addresses, whose characters are limited, the command has no user's text.
        command=" ".join(bundle.command()).replace("%", "%%"),
        final=" ".join(map(str, FINAL_EXITS)),
        stop=STOP_SECONDS,
        no_gpu="yes" if on_cpu else "no",
        load_driver="" if on_cpu else _LOAD_DRIVER,
    )
    return {f"{bundle.name}.service": unit}


def steps(bundle: Bundle) -> dict[str, list[str]]:
    home, name = bundle.home, bundle.name
    as_service = f"sudo -u dasgd env -C {home / TASK} {shlex.join(_variables(bundle))}"
    return {
        f"With dasgd installed in {bundle.options.venv}, run in this folder": [
            "id dasgd || sudo useradd --system --user-group --groups video dasgd",
            f"sudo mkdir -p {home} && sudo cp -rT . {home} && sudo chown -R dasgd: {home}",
            f"sudo install -m 644 {name}.service /etc/systemd/system/",
        ],
        "Check, at the same time as the neighbours": [
            f"{as_service} \\",
            f"    {bundle.preflight}",
        ],
        "Start and follow": [
            f"sudo systemctl daemon-reload && sudo systemctl enable --now {name}",
            f"sudo journalctl -fu {name}",
        ],
        "Take the model": [f"sudo tar -cf - -C {home / RUNS} {bundle.peer.id} | tar -xf -"],
    }


def _variables(bundle: Bundle) -> list[str]:
    path = {"PATH": f"{bundle.options.venv}/bin:/usr/local/bin:/usr/bin:/bin"}
    return [f"{name}={value}" for name, value in (bundle.environment | path).items()]


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'
