"""Hosts in network namespaces. No packet can leave them: they have no route but to each other."""

import os
import secrets
import shlex
import shutil
import subprocess
from contextlib import ExitStack

import pytest

HUB = "hub"


def address_of(number):
    return f"10.77.0.{number}"


class Hosts:
    """A switch in the namespace HUB, where the operator sits, and the hosts plugged into it."""

    def __init__(self, folder):
        if os.geteuid() != 0:
            pytest.skip("making network namespaces needs root")
        if missing := [tool for tool in ("ip", "nft") if not shutil.which(tool)]:
            pytest.skip(f"{' and '.join(missing)} must be installed; see .ci/tools")
        if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
            pytest.skip("this root may not make namespaces")
        self.processes, self._folder = {}, folder
        self._prefix, self._stack = f"dasgd-{secrets.token_hex(3)}", ExitStack()

    def open(self):
        self._make(HUB)
        self.ip(HUB, "link add switch up type bridge", f"addr add {address_of(254)}/24 dev switch")

    def close(self):
        self._stack.close()
        for host in self.processes:
            print(f"--- {host}\n{self.log(host)}")

    def add(self, host, number):
        self._make(host)
        self.ip(
            HUB,
            f"link add to-{host} type veth peer name eth0 netns {self._prefix}-{host}",
            f"link set to-{host} master switch up",
        )
        self.ip(host, "link set eth0 up", f"addr add {address_of(number)}/24 dev eth0")

    def ip(self, host, *commands):
        self.run(host, "ip", "-batch", "-", input="\n".join(commands) + "\n", check=True)

    def drop(self, host, table, rule):
        """Let arriving packets that match `rule` vanish, until `heal`."""
        chain = f"chain arriving {{ type filter hook input priority 0; {rule} drop; }}"
        self.run(host, "nft", "-f", "-", input=f"table inet {table} {{\n{chain}\n}}\n", check=True)

    def heal(self, host, table):
        self.run(host, "nft", "delete", "table", "inet", table, check=True)

    def run(self, host, *command, **options):
        command = [*self._enter(host), *map(str, command)]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=240, **options)

    def start(self, host, setup, command):
        """`ip netns exec` gives the process mounts of its own, which `setup` may change."""
        script = " && ".join(shlex.join(map(str, words)) for words in [*setup, ["exec", *command]])
        with (self._folder / f"{host}.log").open("a") as log:
            process = subprocess.Popen(
                [*self._enter(host), "sh", "-c", script], stdout=log, stderr=log
            )
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        self.processes[host] = process

    def log(self, host):
        return (self._folder / f"{host}.log").read_text()

    def _enter(self, host):
        return ["ip", "netns", "exec", f"{self._prefix}-{host}"]

    def _make(self, host):
        name = f"{self._prefix}-{host}"
        subprocess.run(["ip", "netns", "add", name], check=True)
        self._stack.callback(subprocess.run, ["ip", "netns", "delete", name])
        self.ip(host, "link set lo up")
