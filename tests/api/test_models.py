"""The keys of `model`."""

import pytest
import safetensors.torch
import torch
import torchvision
from torch import nn

import dasgd_node
from dasgd_node import InputError
from dasgd_node.models.blueprint import Blueprint
from dasgd_node.models.built_in import mlp, named_model
from dasgd_node.topology.model import BUILT_IN_MODELS, TORCHVISION_MODELS, Model
from dasgd_node.topology.reading import parse_topology
from tests.harness import ring


def built(folder, outputs=3, shape=(4,), **keys):
    return Blueprint(Model.model_validate({"name": "mlp"} | keys), folder).build(0, shape, outputs)


def test_the_listed_names_are_torchvisions():
    assert set(TORCHVISION_MODELS) == set(torchvision.models.list_models(torchvision.models))


@pytest.mark.parametrize("name", [*BUILT_IN_MODELS, "squeezenet1_1", "mobilenet_v3_small"])
@pytest.mark.parametrize("channels", [1, 3])
def test_a_named_model_sizes_itself_to_the_data(name, channels):
    model = named_model(name, (channels, 32, 32), 7)
    assert model(torch.zeros(2, channels, 32, 32)).shape == (2, 7)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"model": "resnet-18"}, "unknown model 'resnet-18'; did you mean 'resnet18'"),
        ({"model": {"name": "mlp", "pretrained": True}}, "only torchvision's"),
        ({"data": {"name": "csv", "path": "a.csv"}}, "needs `target`"),
        ({"data": {"name": "npz", "path": "a", "ignore": "b"}}, "`ignore` is for csv data"),
    ],
)
def test_a_wrong_section_fails_when_the_topology_is_read(tmp_path, sections, message):
    with pytest.raises(InputError, match=message):
        parse_topology(ring(**sections), tmp_path)


def test_weights_load_from_a_wrapped_checkpoint_and_a_new_head_is_kept(tmp_path):
    saved = mlp((4,), 10).state_dict()
    torch.save({"state_dict": {f"module.{k}": v for k, v in saved.items()}}, tmp_path / "w.pt")
    assert torch.equal(built(tmp_path, 10, weights="w.pt")[5].weight, saved["5.weight"])
    other = built(tmp_path, 3, weights="w.pt")
    assert torch.equal(other[3].weight, saved["3.weight"]) and other[5].out_features == 3


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (mlp((5,), 3).state_dict(), r"'1.weight' is \(128, 5\) there, \(128, 4\) in the model"),
        (nn.Linear(4, 3).state_dict(), "it has no '1.weight'"),
        (mlp((4,), 3), "holds no plain state_dict"),
    ],
)
def test_weights_of_another_model_are_refused(tmp_path, saved, message):
    torch.save(saved, tmp_path / "w.pt")
    with pytest.raises(InputError, match=message):
        built(tmp_path, weights="w.pt")


def test_pretrained_weights_come_from_torchvisions_cache_and_suit_grey_images(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    source = torchvision.models.squeezenet1_1().eval()
    name = torchvision.models.get_model_weights("squeezenet1_1").DEFAULT.url.rpartition("/")[2]
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(source.state_dict(), tmp_path / "hub/checkpoints" / name)
    model = built(tmp_path, shape=(1, 32, 32), name="squeezenet1_1", pretrained=True)
    grey = torch.rand(1, 1, 32, 32)
    expected = source.features(grey.expand(1, 3, 32, 32))
    torch.testing.assert_close(model.features(grey), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("freeze", "trained"),
    [("backbone", "5.weight 5.bias"), (["1", "*.bias"], "3.weight 5.weight")],
)
def test_frozen_layers_end_as_the_weights_file_has_them(tmp_path, freeze, trained):
    start = mlp((1, 8, 8), 10).state_dict()
    safetensors.torch.save_file(start, tmp_path / "w.safetensors")
    section = {"name": "mlp", "weights": tmp_path / "w.safetensors", "freeze": freeze}
    end = dasgd_node.simulate(section, "digits", peers=["a", "b"], iterations=5).state_dict()
    assert [name for name in end if not torch.equal(end[name], start[name])] == trained.split()


def test_freezing_a_layer_that_does_not_exist_is_refused(tmp_path):
    with pytest.raises(InputError, match="no layer is 'backbon'; did you mean 'backbone'"):
        built(tmp_path, freeze="backbon")
