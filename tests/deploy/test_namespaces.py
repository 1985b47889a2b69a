"""Bundles on hosts of their own, each started as its unit, Compose file or manifest says."""

import json
import shutil
import sys
import time

import numpy as np
import pytest
import yaml

from tests.deploy import runtimes
from tests.deploy.hosts import HUB, address_of
from tests.harness import DASGD, ROOT, dasgd, eventually, ring, summary, write_topology

KINDS = {"n1": "systemd", "n2": "systemd", "n3": "compose", "n4": "compose", "n5": "kubernetes"}
ITERATIONS = 200
FROM_OUTSIDE = 'iifname "eth0" tcp flags & (syn | ack) == syn'
# The model takes no more steps than a file allows, so the run cannot outpace the test's faults.
TASK = """
import itertools, pathlib, time, torch

def build():
    model, calls = torch.nn.Linear(2, 2), itertools.count()

    def wait_for_permit(*_):
        call = next(calls)
        while call >= int(pathlib.Path("../runs/permit").read_text() or 0):
            time.sleep(0.05)

    model.register_forward_pre_hook(wait_for_permit)
    return model
"""
GET = """
import contextlib, http.client, sys
with contextlib.suppress(ConnectionRefusedError):
    connection = http.client.HTTPConnection(sys.argv[1])
    connection.request("GET", sys.argv[2])
    print(connection.getresponse().status)
"""


def write_site(path, seed):
    points = np.random.default_rng(seed).normal(size=(200, 2))
    rows = [f"{a},{b},{'up' if a + b > 0 else 'down'}" for a, b in points]
    path.write_text("\n".join(["a,b,side", *rows]))


def start(hosts, host, spec, hidden):
    """Run with only `spec`'s mounts in sight of all that the test made, and no privileges."""
    setup = [["mount", "-t", "tmpfs", "none", "/srv"]]
    for source, target, read_only in spec.mounts:
        mode = "bind,ro" if read_only else "bind"
        setup += [["mkdir", "-p", target], ["mount", "-o", mode, source, target]]
        setup += [] if read_only else [["mount", "-o", "remount,bind,rw", target]]
    setup += [["mount", "-t", "tmpfs", "none", hidden], ["cd", spec.folder]]
    variables = [f"{name}={value}" for name, value in spec.environment.items()]
    # The virtual environment may have another checkout installed.
    variables += [f"PYTHONPATH={ROOT}"]
    confined = ["setpriv", "--no-new-privs", "--bounding-set=-all", "--inh-caps=-all"]
    hosts.start(
        host, setup, [*confined, "env", "-i", "OMP_NUM_THREADS=1", *variables, *spec.command]
    )


def until(hosts, condition, what):
    def met():
        for host, process in hosts.processes.items():
            assert process.poll() is None, hosts.log(host)
        # Each try starts a process, and would take a core from the nodes.
        return condition() or time.sleep(1)

    eventually(met, what)


def first_status(hosts, path):
    shown = hosts.run(HUB, *DASGD, "status", path, "--json").stdout
    return {"iteration": 0, "links": {}} | json.loads(shown)["peers"][0]


def statuses(hosts, path):
    shown = json.loads(hosts.run(HUB, *DASGD, "status", path, "--json").stdout)
    return {peer["peer"]: {"iteration": 0, "members": []} | peer for peer in shown["peers"]}


def test_sites_that_only_dial_out_train_through_a_relay_while_they_come_and_go(hosts, tmp_path):
    kinds = {"relay": "systemd", "n1": "systemd", "n2": "compose", "n3": "systemd"}
    kinds |= {"n4": "kubernetes"}
    (office := tmp_path / "office").mkdir()
    (office / "task.py").write_text(TASK)
    entries = {"relay": {"id": "relay", "address": f"{address_of(1)}:50051", "data": "none"}}
    for number, peer in enumerate(kinds, 1):
        hosts.add(peer, number)
        if peer != "relay":
            hosts.drop(peer, "nat", FROM_OUTSIDE)
            write_site(office / f"{peer}.csv", number)
            entries[peer] = {"id": peer, "listen": False, "data": {"path": f"{peer}.csv"}}
    bundles, specs = {}, {}

    def listed(*ids):
        document = ring(
            peers=[entries[peer] for peer in ("relay", *ids)],
            graph="star",
            model={"factory": "task:build"},
            data={"name": "csv", "target": "side"},
            algorithm={"settle": False},
            training={"iterations": ITERATIONS},
        )
        return write_topology(office, document)

    def deploy(path, *ids):
        assert dasgd("certs", path).returncode == 0
        for kind in {kinds[peer] for peer in ids}:
            own = [peer for peer in ids if kinds[peer] == kind]
            only = [f"--id={peer}" for peer in own]
            assert dasgd("deploy", kind, path, "--venv", sys.prefix, *only).returncode == 0
            for peer in own:
                bundles[peer] = office / "bundles" / kind / peer
                specs[peer] = getattr(runtimes, kind)(bundles[peer])

    def permit(calls):
        for bundle in bundles.values():
            (bundle / "runs" / "permit").write_text(str(calls))

    def applied(path):
        done = hosts.run(HUB, *DASGD, "apply", path, "--timeout", 30)
        assert done.returncode == 0
        return done.stdout

    deploy(path := listed("n1", "n2", "n3"), "relay", "n1", "n2", "n3")
    assert [file.name for file in (bundles["relay"] / "task").iterdir()] == ["topology.yaml"]
    permit(60)
    for peer in bundles:
        start(hosts, peer, specs[peer], hidden=tmp_path)
    until(hosts, lambda: (bundles["n2"] / "runs/n2/checkpoint.safetensors").exists(), "the run")
    until(hosts, lambda: statuses(hosts, path)["n2"]["iteration"] > 0, "training")
    _, _, *check = specs["n2"].spec["healthcheck"]["test"]
    assert hosts.run("n2", sys.executable, *check).returncode == 0

    deploy(path := listed("n1", "n2", "n3", "n4"), "n4")
    assert "Added: n4." in applied(path)
    permit(60)
    start(hosts, "n4", specs["n4"], hidden=tmp_path)
    until(hosts, lambda: "following list 1" in hosts.log("n4"), "the newcomer")
    permit(130)
    until(hosts, lambda: statuses(hosts, path)["n4"]["iteration"] > 40, "the newcomer to train")
    probe = specs["n4"].spec["readinessProbe"]["httpGet"]
    ask = sys.executable, "-c", GET, f"{address_of(5)}:9470", probe["path"]
    assert hosts.run("n4", *ask).stdout == "200\n"

    told = applied(path := listed("n1", "n2", "n4"))
    assert "Removed: n3.\nRevoked 1 key.\nAll peers follow it." in told
    (bundles["n3"] / "runs" / "permit").write_text(str(10**6))
    assert hosts.processes["n3"].wait(240) == 2
    assert "n3 has been removed from the network" in hosts.log("n3")
    # Whoever holds its key tries again, with the old bundle and an empty folder.
    shutil.rmtree(bundles["n3"] / "runs" / "n3")
    start(hosts, "n3", specs["n3"], hidden=tmp_path)
    assert hosts.processes.pop("n3").wait(240) == 2
    assert "refused by relay: n3 has been removed" in hosts.log("n3")
    assert "refused n3: n3 has been removed" in hosts.log("relay")

    permit(10**6)
    assert [process.wait(240) for process in hosts.processes.values()] == [0] * 4
    runs = [bundles[peer] / "runs" / peer for peer in ("n1", "n2", "n4")]
    assert len({(run / "model.safetensors").read_bytes() for run in runs}) == 1
    for ended in map(summary, runs):
        counted = {peer: part["iterations"] for peer, part in ended["took_part"].items()}
        assert 0 < counted["n3"] < ITERATIONS == counted["n1"] > counted["n4"] > 0
        assert (ended["missing"], ended["removed"]) == ([], ["n3"])
        assert ended["test_accuracy"] > 0.9


@pytest.mark.long
def test_five_hosts_train_from_their_own_bundles_through_a_partition(hosts, tmp_path):
    office, peers = tmp_path / "office", []
    office.mkdir()
    for number, peer in enumerate(KINDS, 1):
        hosts.add(peer, number)
        reach = {"listen": False} if peer == "n4" else {"address": f"{address_of(number)}:50051"}
        peers.append(
            {"id": peer, "data": {"path": f"{peer}.csv", "test": f"{peer}-test.csv"}, **reach}
        )
        write_site(office / f"{peer}.csv", number)
        write_site(office / f"{peer}-test.csv", 10 + number)
    hosts.drop("n4", "nat", FROM_OUTSIDE)
    (office / "task.py").write_text(TASK)
    document = ring(
        peers=peers,
        model={"factory": "task:build"},
        data={"name": "csv", "target": "side"},
        algorithm={"settle": False},
        training={"iterations": ITERATIONS},
        network={"peer_timeout": 5},
    )
    path = write_topology(office, document)
    assert dasgd("certs", path).returncode == 0
    for kind in set(KINDS.values()):
        assert dasgd("deploy", kind, path, "--venv", sys.prefix).returncode == 0
    bundles = {peer: office / "bundles" / kind / peer for peer, kind in KINDS.items()}
    specs = {peer: getattr(runtimes, kind)(bundles[peer]) for peer, kind in KINDS.items()}
    runs = {peer: bundles[peer] / "runs" / peer for peer in KINDS}

    def permit(calls):
        for bundle in bundles.values():
            (bundle / "runs" / "permit").write_text(str(calls))

    def reached():
        return first_status(hosts, path)["iteration"]

    def link_to_n2():
        return first_status(hosts, path)["links"].get("n2")

    permit(40)
    for peer in KINDS:
        start(hosts, peer, specs[peer], hidden=tmp_path)
    probe = specs["n5"].spec["readinessProbe"]["httpGet"]
    port = next(p["containerPort"] for p in specs["n5"].spec["ports"] if p["name"] == probe["port"])
    ask = sys.executable, "-c", GET, f"{address_of(5)}:{port}", probe["path"]
    until(hosts, lambda: hosts.run(HUB, *ask).stdout == "200\n", "n5 to be ready")
    until(hosts, lambda: reached() > 0, "training")
    for peer in ("n3", "n4"):
        _, _, *check = specs[peer].spec["healthcheck"]["test"]
        assert hosts.run(peer, sys.executable, *check).returncode == 0

    hosts.drop("n1", "cut", f"ip saddr {address_of(2)}")
    hosts.drop("n2", "cut", f"ip saddr {address_of(1)}")
    until(hosts, lambda: link_to_n2() not in (None, "up"), "the link to be lost")
    permit(160)
    until(hosts, lambda: reached() > 50, "training without the link")
    assert link_to_n2() != "up"
    hosts.heal("n1", "cut")
    hosts.heal("n2", "cut")
    until(hosts, lambda: link_to_n2() == "up", "the link to heal")
    permit(10**6)

    assert [process.wait(240) for process in hosts.processes.values()] == [0] * 5
    assert len({(run / "model.safetensors").read_bytes() for run in runs.values()}) == 1
    for run in runs.values():
        told = summary(run)
        assert (told["iterations"], told["missing"]) == (ITERATIONS, [])
        assert [part["samples"] for part in told["took_part"].values()] == [200] * 5
        assert told["test_accuracy"] > 0.95


@pytest.mark.long
def test_a_host_name_may_resolve_late_and_change_its_address(hosts, tmp_path):
    # `c` never comes, which keeps the others linked and waiting.
    peers = [{"id": "b", "address": "late.test:50051"}, {"id": "a", "listen": False}]
    document = ring(peers=[*peers, {"id": "c", "listen": False}], graph="star")
    path = write_topology(tmp_path, document | {"network": {"peer_timeout": 3}})
    dasgd("certs", path)
    (names := tmp_path / "hosts").write_text("")
    for number, peer in enumerate("ab", 1):
        hosts.add(peer, number)
        command = [*DASGD, "node", path, "--id", peer, "--out", tmp_path / "out"]
        hosts.start(peer, [["mount", "--bind", names, "/etc/hosts"]], command)

    def link_to_a(number):
        # Only the system's resolver, which also knows .local names, reads this short form.
        document["peers"][0]["address"] = f"10.77.{number}:50051"
        (seen := tmp_path / "operator.yaml").write_text(yaml.safe_dump(document))
        return first_status(hosts, seen)["links"].get("a")

    until(hosts, lambda: "the host name does not resolve" in hosts.log("a"), "a to try the name")
    names.write_text(f"{address_of(2)} late.test\n")
    until(hosts, lambda: link_to_a(2) == "up", "the name to be found")

    hosts.ip("b", "addr flush dev eth0", f"addr add {address_of(3)}/24 dev eth0")
    until(hosts, lambda: link_to_a(3) not in (None, "up"), "the old address to be lost")
    names.write_text(f"{address_of(3)} late.test\n")
    until(hosts, lambda: link_to_a(3) == "up", "the new address to be found")
