"""What each device is given, and what it is not."""

import base64

import pytest

from dasgd_node.deploy.bundles.bundle import Options
from dasgd_node.deploy.bundles.writing import write_bundles
from dasgd_node.errors import InputError
from dasgd_node.topology.agreement import layout_settings, run_settings
from dasgd_node.topology.reading import load_topology
from dasgd_node.transport.tls import Identity
from tests.deploy.running import prepared
from tests.harness import dasgd, ring, write_topology

CSV = {"name": "csv", "target": "y"}


def lay(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def deploy(path, kind="systemd", out="bundles", **options):
    out = path.parent / out
    return out, "\n".join(write_bundles(load_topology(path), kind, out, Options(**options)))


def task_of(bundle):
    task = bundle / "task"
    return {str(f.relative_to(task)) for f in task.rglob("*") if f.is_file()} - {"topology.yaml"}


def bundled(bundle):
    return load_topology(bundle / "task" / "topology.yaml")


@pytest.mark.parametrize("kind", ["systemd", "compose", "kubernetes"])
def test_a_bundle_holds_its_own_key_and_no_other(tmp_path, kind):
    path, certs = prepared(tmp_path, ring(3)), tmp_path / "certs"
    keys = {key.stem: key.read_bytes() for key in certs.glob("*.key")}
    # As from a user whose authority came as one file.
    (certs / "ca.crt").write_bytes((certs / "ca.crt").read_bytes() + keys["ca"])
    assert dasgd("deploy", kind, path, "--include", ".", umask=0).returncode == 0
    for peer in ("n0", "n1", "n2"):
        bundle, held = tmp_path / "bundles" / kind / peer, set()
        for file in filter(lambda file: file.is_file(), bundle.rglob("*")):
            for holder, key in keys.items():
                if key in file.read_bytes() or base64.b64encode(key) in file.read_bytes():
                    held.add((holder, file.stat().st_mode & 0o777))
        assert held == {(peer, 0o600)}
        assert bundle.stat().st_mode & 0o777 == 0o700
        topology = bundled(bundle)
        Identity.load(topology.resolve(topology.network.certs), peer)
        assert (run_settings(topology) | layout_settings(topology)) == (
            run_settings(load_topology(path)) | layout_settings(load_topology(path))
        )


def test_a_bundle_holds_the_code_weights_and_data_of_its_own_node(tmp_path):
    project = tmp_path / "project"
    lay(
        tmp_path,
        {
            "project/task.py": "import torch\nraise SystemExit\ndef build():\n import nets.wide",
            "project/nets/__init__.py": "",
            "project/nets/wide.py": "from . import blocks\nfrom .deep.end import last",
            "project/nets/blocks.py": "import task",
            "project/nets/deep/end.py": "from ..sizes import *",
            "project/nets/sizes.py": "",
            "project/nets/unused.py": "",
            "project/losses.py": "",
            "project/private_loader.py": "",
            "project/sites/n0.csv": "zero",
            "n1.csv": "one",
            "start.safetensors": "weights",
        },
    )
    peers = [
        {"id": "n0", "data": {"path": "sites/n0.csv"}},
        {"id": "n1", "data": {"path": "../n1.csv"}},
        {"id": "n2", "data": {"factory": "private_loader:load"}},
        {"id": "n3", "data": {"path": str(tmp_path / "n3.csv")}},
    ]
    model = {"factory": "task:build", "weights": "../start.safetensors"}
    document = ring(peers=peers, model=model, data=CSV, training={"loss": "losses:hinge"})
    out, notes = deploy(prepared(project, document))

    code = {"task.py", "losses.py", "nets/deep/end.py"}
    code |= {f"nets/{name}.py" for name in ("__init__", "wide", "blocks", "sizes")}
    own = {"n2": {"private_loader.py"}, "n3": set()}
    for peer, text in (("n0", "zero"), ("n1", "one")):
        topology = bundled(out / peer)
        own[peer] = {typed := topology.data_of(topology.peer(peer)).path}
        assert topology.resolve(typed).read_text() == text
    for peer, files in own.items():
        topology = bundled(out / peer)
        assert topology.resolve(topology.model.weights).read_text() == "weights"
        assert task_of(out / peer) == {*code, *files, topology.model.weights}
    assert f"n3: {tmp_path / 'n3.csv'} is not copied" in notes


def test_a_file_that_several_peers_name_goes_to_none_unless_included(tmp_path):
    lay(tmp_path, {"all.csv": "everyone's rows"})
    path = prepared(tmp_path, ring(2, data=CSV | {"path": "all.csv"}))
    out, notes = deploy(path)
    assert task_of(out / "n0") == set()
    assert "n0, n1: all.csv is named by several peers" in notes
    out, notes = deploy(path, out="again", include=["all.csv"])
    assert (task_of(out / "n0"), notes) == ({"all.csv"}, "")


def test_a_folder_goes_without_the_data_of_others_that_is_in_it_or_linked_from_it(tmp_path):
    lay(tmp_path, {"photos/cat/1.png": "", "photos/theirs/cat/2.png": "", "notes/n1.txt": ""})
    lay(tmp_path, {"notes/n0.txt": "", "notes/all.txt": ""})
    (tmp_path / "photos" / "link.png").symlink_to(tmp_path / "photos/theirs/cat/2.png")
    (tmp_path / "photos" / "loop").symlink_to(tmp_path / "photos")
    peers = [{"id": "n0"}, {"id": "n1", "data": {"path": "photos/theirs"}}]
    path = prepared(tmp_path, ring(peers=peers, data={"name": "image-folder", "path": "photos"}))
    for run in ("first", "second"):
        out, _ = deploy(path, out=run, include=["notes/{id}.txt", "."])
        assert task_of(out / "n0") == {"photos/cat/1.png", "notes/n0.txt", "notes/all.txt"}
        assert task_of(out / "n1") == {"photos/theirs/cat/2.png", "notes/n1.txt", "notes/all.txt"}


def test_a_public_data_set_that_is_not_here_is_downloaded_to_the_writable_folder(tmp_path):
    out, _ = deploy(prepared(tmp_path, ring(2, data="mnist")))
    topology = bundled(out / "n1")
    place = topology.resolve(topology.data_of(topology.peer("n1")).path).resolve()
    assert place.is_relative_to(out / "n1" / "runs")


def test_a_key_that_was_made_on_its_device_is_asked_for(tmp_path):
    path = prepared(tmp_path, ring(2))
    (tmp_path / "certs" / "n1.key").unlink()
    out, notes = deploy(path, "kubernetes")
    assert "n1: its key is not here" in notes
    assert not (out / "n1" / "manifests" / "secret.yaml").exists()
    assert "kubectl create secret generic dasgd-n1" in (out / "n1" / "README.txt").read_text()


@pytest.mark.parametrize(
    ("changes", "include", "told"),
    [
        ({}, ["certs"], "holds private keys"),
        ({}, ["certs/ca.key"], "holds private keys"),
        ({}, ["tangle"], "cannot copy .*knot: Too many levels"),
        ({}, ["absent"], "does not exist"),
        ({}, ["../x"], "give a path inside"),
        ({"data": CSV | {"path": "~/own.csv"}}, [], "write ~/own.csv in full"),
        ({"model": {"factory": "broken:build"}}, [], "broken.py: SyntaxError"),
        ({"peers": [{"id": "n0", "address": "pi:1"}, "n1"]}, [], "n1 needs an `address`"),
        ({"peers": ["n0", "n1", "n2"]}, [], "n2.crt: No such file.*dasgd certs"),
    ],
)
def test_bad_input_is_named_and_nothing_is_left_behind(tmp_path, changes, include, told):
    prepared(tmp_path, ring(2))
    lay(tmp_path, {"broken.py": "def", "tangle/file": ""})
    (tmp_path / "tangle" / "knot").symlink_to("knot")
    path, before = write_topology(tmp_path, ring(2, **changes)), set(tmp_path.iterdir())
    with pytest.raises(InputError, match=told):
        deploy(path, include=include)
    assert set(tmp_path.iterdir()) == before


def test_older_bundles_are_never_overwritten(tmp_path):
    out, _ = deploy(path := prepared(tmp_path, ring(2)))
    lay(out, {"n0/runs/n0/model.safetensors": "a week's work"})
    with pytest.raises(InputError, match="is not empty"):
        deploy(path)
    assert (out / "n0/runs/n0/model.safetensors").read_text() == "a week's work"


def test_a_pretrained_model_is_carried_if_it_is_a_folder_and_else_named(tmp_path):
    lay(tmp_path, {"Bert/config.json": "{}", "n0.csv": "", "n1.csv": ""})
    peers = [{"id": peer, "data": {"path": f"{peer}.csv"}} for peer in ("n0", "n1")]
    document = ring(2, peers=peers, model="./Bert", data={"name": "text"})
    out, notes = deploy(prepared(tmp_path, document))
    assert task_of(out / "n1") == {"Bert/config.json", "n1.csv"}
    assert bundled(out / "n1").model.name == "./Bert"
    assert "dasgd-node[huggingface]" in notes
    out, notes = deploy(prepared(tmp_path, document | {"model": "owner/Bert"}), out="named")
    assert task_of(out / "n1") == {"n1.csv"}
    assert "owner/Bert is downloaded" in notes
