"""The generated files, as judged by their own tools."""

import shutil
import subprocess

import kubernetes_validate
import pytest
import yaml

from dasgd_node.deploy.bundles.bundle import Options
from dasgd_node.deploy.bundles.writing import write_bundles
from dasgd_node.deploy.certificates import make_certificates
from dasgd_node.topology.reading import load_topology
from tests.deploy import runtimes
from tests.harness import ROOT, dasgd, ring, write_topology

EXAMPLES = ROOT / "deploy" / "examples"
ODD = "/mnt/a b/$HOME/${X}/%h/'\"; #\\"
ODD_PEERS = [
    {"id": "1e3", "address": "[fe80::1%eth0]:50051", "device": "cuda:1", "data": {"path": ODD}},
    {"id": "A_b", "address": "b.example.org:443", "bind": "192.0.2.1:50051", "device": "cpu"},
    {"id": "a-b", "listen": False},
    {"id": "y_", "address": "192.0.2.2:50051"},
]


def tool(name, *arguments, **options):
    if not shutil.which(name):
        pytest.skip(f"{name} is not installed; see .ci/tools")
    result = subprocess.run([name, *arguments], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result


def bundles(path, kind, **options):
    topology, out = load_topology(path), path.parent / kind
    make_certificates(path.parent / "certs", topology.ids)
    write_bundles(topology, kind, out, Options(**options))
    return [out / peer for peer in topology.ids]


@pytest.fixture
def odd(tmp_path):
    data = {"name": "csv", "target": "y", "path": "own.csv"}
    return write_topology(tmp_path, ring(peers=ODD_PEERS, data=data))


@pytest.fixture
def cluster(tmp_path):
    return tmp_path / shutil.copy(EXAMPLES / "one-cluster.yaml", tmp_path)


def test_units_pass_systemds_check_and_keep_a_users_text_as_text(odd):
    made = bundles(odd, "systemd", venv=ODD, metrics="[fe80::1%eth0]:9464")
    units = [unit for bundle in made for unit in bundle.glob("*.service")]
    assert len({unit.name for unit in units}) == 4
    assert "dasgd-" not in tool("systemd-analyze", "verify", *units).stderr
    # At this level systemd prints the unit as it understood it.
    parsed = tool("systemd-analyze", "verify", units[0], env={"SYSTEMD_LOG_LEVEL": "debug"}).stdout
    assert f"Environment: PATH={ODD}/bin:" in parsed
    assert "--metrics=[fe80::1%eth0]:9464" in parsed
    tool("systemd-analyze", "security", "--offline=true", "--threshold=25", units[0])


@pytest.mark.parametrize("kind", ["systemd", "compose", "kubernetes"])
def test_the_tally_has_a_writable_folder_apart_from_the_runs(cluster, kind):
    bundle = bundles(cluster, kind)[0]
    start = getattr(runtimes, kind)(bundle)
    assert (bundle / "state", start.environment["XDG_STATE_HOME"], False) in start.mounts
    assert (bundle / "state").is_dir()


def test_a_unit_restarts_after_what_a_restart_can_mend(odd):
    unit = runtimes.unit_of(bundles(odd, "systemd")[0])
    assert (unit["Restart"], unit["RestartPreventExitStatus"]) == ("on-failure", "2 4 5")
    assert "130" in unit["RestartForceExitStatus"].split()


def test_compose_files_pass_composes_check_and_keep_a_users_text_as_text(odd):
    made = bundles(odd, "compose", image="registry.example.org/$USER:1")
    configs = [tool("docker-compose", "config", cwd=bundle).stdout for bundle in made]
    # Compose prints a literal $ doubled, as it reads it.
    services = [yaml.safe_load(text.replace("$$", "$"))["services"] for text in configs]
    (first,) = services[0].values()
    assert first["image"] == "registry.example.org/$USER:1"
    assert first["volumes"][-1]["source"] == first["volumes"][-1]["target"] == ODD
    assert first["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    # Peers may share a host, and with it its ports.
    assert len({service["command"][-1] for named in services for service in named.values()}) == 4


def test_manifests_pass_the_kubernetes_schema(odd, cluster):
    devices = bundles(odd, "kubernetes")
    (cluster.parent / "kubernetes").rename(moved := cluster.parent / "devices")
    for bundle in (moved / devices[0].name, moved / "A_b", bundles(cluster, "kubernetes")[0]):
        apart = [yaml.safe_load((bundle / f).read_text()) for f in ("fetch.yaml", "state.yaml")]
        for manifest in (*runtimes.manifests_of(bundle).values(), *apart):
            kubernetes_validate.validate(manifest, "1.33", strict=True)


def test_a_peer_with_its_own_address_or_data_is_pinned_to_its_device(odd):
    gpu, routed, hidden, _ = (
        runtimes.manifests_of(bundle)["Job"]["spec"]["template"]["spec"]
        for bundle in bundles(odd, "kubernetes")
    )
    assert gpu["volumes"][-1]["hostPath"]["path"] == ODD
    assert gpu["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": 1}
    published = {"containerPort": 50051, "hostPort": 50051, "hostIP": "192.0.2.1"}
    assert routed["containers"][0]["ports"][1] == {"name": "grpc", **published}
    assert [port["name"] for port in hidden["containers"][0]["ports"]] == ["health"]
    assert len({key for pod in (gpu, routed, hidden) for key in pod["nodeSelector"]}) == 3


def test_peers_without_addresses_dial_each_others_services(cluster):
    for bundle in bundles(cluster, "kubernetes"):
        manifests, start = runtimes.manifests_of(bundle), runtimes.kubernetes(bundle)
        service, template = manifests["Service"], manifests["Job"]["spec"]["template"]
        projected = next(source for source, target, _ in start.mounts if target == start.folder)
        address = load_topology(projected / "topology.yaml").peer(bundle.name).address
        assert address == f"{service['metadata']['name']}:{service['spec']['ports'][0]['port']}"
        assert service["spec"]["selector"] == template["metadata"]["labels"]
        assert service["spec"]["publishNotReadyAddresses"]
        assert "nodeSelector" not in template["spec"]


@pytest.mark.parametrize(("option", "text"), [("--venv", "/x\nUser=root"), ("--image", "a\nb")])
def test_text_that_a_unit_or_a_command_cannot_hold_is_refused(odd, option, text):
    result = dasgd("deploy", "systemd", odd, option, text)
    assert (result.returncode, f"argument {option}" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("example", "kind", "file"),
    [
        ("five-pis", "systemd", "dasgd-pi1.service"),
        ("three-sites", "compose", "compose.yaml"),
        ("one-cluster", "kubernetes", "manifests/node.yaml"),
    ],
)
def test_the_examples_show_what_deploy_writes_today(tmp_path, example, kind, file):
    first = bundles(tmp_path / shutil.copy(EXAMPLES / f"{example}.yaml", tmp_path), kind)[0]
    shown = EXAMPLES / example / (first / file).name
    assert (first / file).read_text() == shown.read_text()
