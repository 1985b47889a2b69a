"""What it takes to install on a device, as far as the files show. scripts/platforms runs it."""

import re
import sys
from importlib.metadata import packages_distributions
from importlib.resources import files

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from dasgd_node.deploy.bundles.bundle import Options
from dasgd_node.deploy.bundles.writing import write_bundles
from dasgd_node.deploy.certificates import make_certificates
from dasgd_node.topology.reading import load_topology
from tests.harness import ROOT, ring, write_topology

tomllib = pytest.importorskip("tomllib")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DOCKERFILE = ROOT / "deploy" / "Dockerfile"


def test_pip_is_upgraded_before_it_reads_another_index():
    """Debian 12's pip discards the wheels of PyTorch's index, which spells their names apart."""
    for path in (DOCKERFILE, ROOT / "README.md", ROOT / "docs" / "hardware.md"):
        before, found, _ = path.read_text().partition("--index-url")
        assert not found or re.search("--upgrade pip|--upgrade-deps", before), path


def test_the_cuda_image_has_a_compiler_for_triton():
    stage = DOCKERFILE.read_text().partition("AS cuda")[2].partition("FROM")[0]
    assert re.search("apt-get install .*gcc libc6-dev", stage)


@pytest.mark.parametrize(("name", "version"), [("torch", "2.10.0"), ("pyarrow", "21.0.0")])
def test_releases_that_die_on_a_pi_4_are_ruled_out_there_alone(name, version):
    def allowed(machine):
        return all(
            version in need.specifier
            for need in map(Requirement, PROJECT["dependencies"])
            if need.name == name
            and (not need.marker or need.marker.evaluate({"platform_machine": machine}))
        )

    assert (allowed("aarch64"), allowed("x86_64")) == (False, True)


def test_what_the_scripts_import_is_in_an_extra_for_them():
    extras = PROJECT["optional-dependencies"]
    rivals = re.findall(r"(?m)^\w.*", (ROOT / "scripts/speed/requirements.txt").read_text())
    listed = PROJECT["dependencies"] + extras["bench"] + extras["huggingface"] + rivals
    declared = {canonicalize_name(Requirement(line).name) for line in listed}
    code = "".join(path.read_text() for path in ROOT.glob("scripts/**/*.py"))
    imported = set(re.findall(r"(?m)^ *(?:from (?=\S+ import)|import )(\w+)", code))
    sources = packages_distributions()
    foreign = imported - sys.stdlib_module_names - {"dasgd_node", "scripts", "tests"}
    lacking = {n for n in foreign if not declared & {*map(canonicalize_name, sources.get(n, [n]))}}
    assert not lacking


def test_a_unit_loads_nvidias_driver_outside_its_sandbox_unless_it_is_for_the_cpu(tmp_path):
    peers = [{"id": device, "device": device} for device in ("auto", "cuda", "cpu")]
    topology = load_topology(write_topology(tmp_path, ring(peers=peers)))
    make_certificates(tmp_path / "certs", topology.ids)
    write_bundles(topology, "systemd", tmp_path / "out", Options())
    units = [(tmp_path / f"out/{peer}/dasgd-{peer}.service").read_text() for peer in topology.ids]
    loads = ["ExecStartPre=-+/usr/bin/nvidia-modprobe --unified-memory" in unit for unit in units]
    assert loads == [True, True, False]


def test_the_oldest_python_has_every_standard_module_that_is_imported():
    """mypy checks the rest for that Python, but passes over modules that it does not find."""
    oldest = int(PROJECT["requires-python"].removeprefix(">=3."))
    table = (files("mypy") / "typeshed/stdlib/VERSIONS").read_text()
    later = {name for name, at in re.findall(r"(?m)^(\S+): 3\.(\d+)", table) if int(at) > oldest}
    code = "".join(path.read_text() for path in ROOT.glob("dasgd_node/**/*.py"))
    assert "tomllib" in later
    assert not later.intersection(re.findall(r"(?m)^ *(?:from|import) ([\w.]+)", code))
