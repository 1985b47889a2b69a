import pytest
import torch
import torchvision
from torch import nn

from dasgd_node.errors import InputError
from dasgd_node.models.built_in import Quarters, cnn, named_model


@pytest.mark.parametrize("sides", [(1, 1), (2, 2), (2, 3), (5, 1), (4, 7)])
def test_quarters_are_what_adaptive_pooling_gives(sides):
    maps = torch.randn(2, 3, *sides)
    torch.testing.assert_close(Quarters()(maps), nn.AdaptiveAvgPool2d(2)(maps))


def test_the_cnn_pools_oblong_pictures_without_the_kernel_that_mps_lacks(monkeypatch):
    monkeypatch.delattr(nn.functional, "adaptive_avg_pool2d")
    assert cnn((3, 30, 40), 5)(torch.zeros(2, 3, 30, 40)).shape == (2, 5)


@pytest.mark.parametrize(("name", "side"), [("vit_h_14", 518), ("vit_b_16", 384)])
def test_a_transformer_is_built_for_the_size_of_its_published_weights(name, side):
    assert torchvision.models.get_model_weights(
        name
    ).IMAGENET1K_SWAG_E2E_V1.transforms().crop_size == [side]
    with torch.device("meta"):
        model = named_model(name, (3, side, side), 2)
    assert model.encoder.pos_embedding.shape[1] == (side // int(name[-2:])) ** 2 + 1


def test_a_size_that_a_transformer_cannot_cut_into_patches_is_refused():
    with pytest.raises(InputError, match=r"vit_b_16 cannot take images of shape .*patch size"):
        named_model("vit_b_16", (3, 100, 100), 2)
