"""Image folders, .npz files and augmentation."""

import json

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

import dasgd_node
from dasgd_node.data import image_folders
from dasgd_node.data.batches import BatchSampler
from dasgd_node.data.card import Card
from dasgd_node.data.image_folders import decode
from dasgd_node.data.new_inputs import new_inputs
from dasgd_node.errors import InputError
from dasgd_node.topology.reading import parse_topology
from tests.data.sites import Members, ThreadGate, agreed, network, privately, write_image
from tests.harness import ring, simulated

FOLDER = {"name": "image-folder"}
NPZ = {"name": "npz", "path": "a.npz"}


def colours(folder, names, count=6, size=(8, 8)):
    for name in names:
        for number in range(count):
            write_image(folder / name / f"{number}.png", name, size)
    return folder


def test_a_class_has_one_number_at_peers_that_lack_others(tmp_path):
    paths = colours(tmp_path / "a", ["blue", "red"]), colours(tmp_path / "b", ["green", "Red"])
    both = agreed(network(paths, FOLDER), tmp_path)
    assert both.classes == ["blue", "green", "red"]
    for peer in (0, 1):
        images, labels = both.everything(peer)
        assert labels.tolist() == (2 - images.mean((2, 3)).argmax(1)).tolist()


def test_litter_is_ignored_and_subfolders_and_capitals_are_not(tmp_path):
    root = colours(tmp_path / "a", ["blue", "red"], count=2)
    write_image(root / "red/2024/photo.JPG", "red", (30, 20))
    write_image(root / ".ipynb_checkpoints/0.png", "red")
    write_image(root / "__MACOSX/red/0.png", "red")
    for name in (".DS_Store", "red/.DS_Store", "red/._0.png", "red/Thumbs.db", "README.txt"):
        (root / name).write_bytes(b"\0\5\26\7")
    one = agreed(network([root], FOLDER), tmp_path)
    assert one.classes == ["blue", "red"]
    assert one.everything()[1].tolist() == [0, 0, 1, 1, 1]


@pytest.mark.parametrize("inspected", [200, 1])
@pytest.mark.parametrize("length", [0, 50])
def test_a_corrupt_image_names_its_file(tmp_path, monkeypatch, inspected, length):
    monkeypatch.setattr(image_folders, "INSPECTED", inspected)
    bad = colours(tmp_path / "a", ["blue", "red"]) / "red/3.png"
    bad.write_bytes(bad.read_bytes()[:length])
    with pytest.raises(InputError, match=r"cannot read the image .*red/3\.png"):
        simulated(network([tmp_path / "a"], FOLDER), tmp_path / "out")


def test_a_shared_folder_is_split_and_its_test_folder_is_found(tmp_path):
    colours(tmp_path / "all/train", ["blue", "red"])
    colours(tmp_path / "all/val", ["blue", "red"], count=3)
    write_image(tmp_path / "all/test/unlabelled.png", "red")
    three = agreed(ring(3, data=FOLDER | {"path": "all"}), tmp_path)
    assert [(len(data.train), len(data.test)) for data in three.data] == [(4, 2)] * 3


def test_train_can_be_a_class(tmp_path):
    for name in ("bus", "train"):
        write_image(tmp_path / "a" / name / "0.png", "red")
    assert agreed(network(["a"], FOLDER), tmp_path).classes == ["bus", "train"]


@pytest.mark.parametrize(
    ("model", "keys", "shape"),
    [
        ("cnn", {}, [3, 32, 64]),
        ("resnet18", {}, [3, 100, 200]),
        ("cnn", {"image_size": 12, "channels": 1}, [1, 12, 12]),
    ],
)
def test_the_size_suits_the_images_and_the_model(tmp_path, model, keys, shape):
    root = colours(tmp_path / "a", ["blue", "red"], size=(200, 100))
    assert agreed(network([root], FOLDER | keys, model=model), tmp_path).spec.shape == shape


def test_deep_transparent_and_turned_images_look_as_a_viewer_shows_them(tmp_path):
    Image.fromarray(np.full((2, 2), 128 * 257, np.uint16)).save(tmp_path / "deep.png")
    Image.new("RGBA", (2, 2), (0, 0, 0, 0)).save(tmp_path / "clear.png")
    turned = Image.fromarray(np.array([[0, 255], [0, 255]], np.uint8))
    (exif := Image.Exif())[0x0112] = 6
    turned.save(tmp_path / "turned.png", exif=exif)
    seen = {path.stem: decode(str(path), 2, 2, 1).ravel().tolist() for path in tmp_path.iterdir()}
    assert seen == {"deep": [128] * 4, "clear": [255] * 4, "turned": [0, 0, 255, 255]}


def scans(folder, brightest):
    """Two classes of 16-bit files that hold every level up to `brightest`."""
    levels = (np.arange(4096) % (brightest + 1)).reshape(64, 64).astype(np.uint16)
    for name, pixels in (("0", levels), ("1", levels.T)):
        (folder / name).mkdir(parents=True)
        Image.fromarray(pixels).save(folder / name / "scan.png")
    return folder


def saved_card(sites, folder):
    (folder / "model.json").write_bytes(sites.tasks[0].exports(sites.spec)["model.json"])
    return Card.read(folder)


def test_twelve_bit_pictures_keep_their_levels_on_one_scale_at_all_peers(tmp_path):
    paths = scans(tmp_path / "a", 4095), scans(tmp_path / "dim", 1000)
    both = agreed(network(paths, FOLDER), tmp_path)
    bright, dim = (both.everything(peer)[0][0, 0].flatten() for peer in (0, 1))
    assert len(bright.unique()) == 4096
    assert bright[-1].item() == pytest.approx((255 - 123.675) / 58.395)
    assert torch.equal(bright[:1001], dim[:1001])
    card = saved_card(both, tmp_path)
    again = new_inputs(card, paths[0], None).examples.take(np.arange(2), False)[0]
    assert card.format == 2 and torch.equal(again, both.everything()[0])


def test_deep_pictures_keep_their_levels_under_privacy_without_being_measured(tmp_path):
    data = FOLDER | {"image_size": 64, "classes": ["0", "1"]}
    one = privately(network([scans(tmp_path / "a", 4095)], data, privacy={"epsilon": 3}), tmp_path)
    assert one.spec.preprocessing["inputs"]["bits"] == 16
    assert len(one.everything()[0][0, 0].unique()) == 4096


@pytest.mark.parametrize("suffix", ["jpg", "tif"])
def test_portrait_photos_are_measured_upright(tmp_path, suffix):
    (exif := Image.Exif())[0x0112] = 6
    for name in ("blue", "red"):
        (tmp_path / "a" / name).mkdir(parents=True)
        Image.new("RGB", (400, 200), name).save(tmp_path / f"a/{name}/0.{suffix}", exif=exif)
    assert agreed(network(["a"], FOLDER), tmp_path).spec.shape == [3, 64, 32]


@pytest.mark.parametrize(
    ("name", "by_file", "side", "mean", "resize"),
    [
        ("efficientnet_v2_l", False, 480, 127.5, "bicubic"),
        ("vit_h_14", False, 518, 123.675, "bicubic"),
        ("efficientnet_b1", True, 240, 123.675, "bilinear"),
        ("resnet18", False, 224, 123.675, "bilinear"),
    ],
)
def test_pretrained_weights_bring_their_own_size_mean_and_filter(
    tmp_path, name, by_file, side, mean, resize
):
    file = torchvision.models.get_model_weights(name).DEFAULT.url.rpartition("/")[2]
    model = {"name": name} | ({"weights": file} if by_file else {"pretrained": True})
    document = network([colours(tmp_path / "a", ["blue", "red"])], FOLDER, model=model)
    source = image_folders.ImageFolderSource(parse_topology(document, tmp_path), "n0")
    encoding = source.agree_on_inputs(ThreadGate(Members(["n0"]), "n0"), None)
    assert (encoding.shape, encoding.resize) == ([side, side, 3], resize)
    assert encoding.mean[0] == pytest.approx(mean)


@pytest.mark.parametrize("resize", ["bilinear", "bicubic", None])
def test_pictures_are_resized_with_the_recorded_filter_and_older_files_mean_bilinear(
    tmp_path, resize
):
    one = agreed(network([colours(tmp_path / "a", ["blue", "red"])], FOLDER), tmp_path)
    stored = saved_card(one, tmp_path).model_dump()
    assert (stored["format"], stored["inputs"].pop("resize")) == (1, "bilinear")
    stored["inputs"] |= {"mean": []} | ({"resize": resize} if resize else {})
    (tmp_path / "model.json").write_text(json.dumps(stored))
    picture = Image.fromarray(np.random.RandomState(0).randint(256, size=(30, 20, 3), dtype="u1"))
    picture.save(file := tmp_path / "new.png")
    seen = new_inputs(Card.read(tmp_path), file, None).examples.take(np.arange(1), False)[0]
    expected = picture.resize((8, 8), Image.Resampling[(resize or "bilinear").upper()])
    assert np.array_equal(seen[0].movedim(0, -1), expected)


def test_augmentation_varies_with_the_iteration_alone_and_spares_evaluation(tmp_path):
    plain = agreed(ring(1), tmp_path)
    varied = agreed(ring(1, data={"name": "digits", "augment": True}), tmp_path)
    assert torch.equal(plain.everything()[0], varied.everything()[0])
    schedule = BatchSampler(varied.data[0].train, np.arange(1), 1, seed=0)
    images = [schedule[iteration].args[0] for iteration in [*range(200), 3]]
    assert torch.equal(images[3], images[-1])
    # Three shifts down, three across, and the mirror image of each.
    assert len(torch.cat(images).unique(dim=0)) == 18


def test_arrays_are_scaled_for_built_in_models_and_keep_their_class_numbers(tmp_path):
    random = np.random.RandomState(0)
    for name, labels in (("a", [0, 3]), ("b", [1, 3])):
        x = random.randn(50, 2) * [1, 1000] + (500 if name == "a" else 0)
        np.savez(tmp_path / name, X=x, y=np.resize(labels, 50))
    both = agreed(network(["a.npz", "b.npz"], {"name": "npz"}), tmp_path)
    pooled = torch.cat([both.everything(peer)[0] for peer in (0, 1)])
    assert pooled.mean(0).tolist() == pytest.approx([0, 0], abs=1e-9)
    assert pooled.std(0, correction=0).tolist() == pytest.approx([1, 1])
    assert both.everything(1)[1][:2].tolist() == [1, 3] and both.spec.outputs == 4


@pytest.mark.parametrize("shape", [(8, 8), (8, 8, 3), (3, 8, 8)])
def test_a_run_on_image_arrays_predicts_arrays_and_image_files(tmp_path, shape):
    bright = np.arange(120) % 2
    x = (np.random.RandomState(0).randint(60, size=(*shape, 120)) + 190 * bright).astype(np.uint8)
    x, y = np.moveaxis(x, -1, 0), np.array(["dark", "light"])[bright]
    np.savez(tmp_path / "a", x_train=x[:100], y_train=y[:100], x_test=x[100:], y_test=y[100:])
    document = ring(2, data=NPZ, training={"epochs": 15})
    result = simulated(document, tmp_path / "out", folder=tmp_path)
    assert result["took_part"]["n0"]["samples"] == 50 and result["test_accuracy"] == 1
    assert dasgd_node.predict(tmp_path / "out", tmp_path / "a.npz") == y[100:].tolist()
    files = [write_image(tmp_path / f"{name}.jpg", name, (40, 30)) for name in ("white", "black")]
    assert dasgd_node.predict(tmp_path / "out", files) == ["light", "dark"]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": [1], "b": [1]}, "needs arrays `x` and `y`"),
        ({"x": [[1.0], [np.nan]], "y": [0, 1]}, "sample 1 holds NaN"),
        ({"x": [[1], [2]], "y": [0]}, "2 inputs, but targets"),
        ({"x": np.array([{}, {}]), "y": [0, 1]}, "holds Python objects"),
    ],
)
def test_a_bad_archive_is_refused_with_the_cause(tmp_path, arrays, message):
    np.savez(tmp_path / "a", **arrays)
    with pytest.raises(InputError, match=message):
        agreed(ring(1, data=NPZ), tmp_path)
