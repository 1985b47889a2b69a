"""The examples run, and learn. test_tutorials.py runs those that have a tutorial."""

import runpy
import shutil
import sys

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from sklearn.neural_network import MLPClassifier

import dasgd_node
from tests.data.sites import write_image
from tests.harness import ROOT, summary


@pytest.fixture
def example(tmp_path, monkeypatch):
    """Copies an example, enters its folder and runs one of its scripts."""

    def run(name, script, *arguments):
        litter = shutil.ignore_patterns("data", "runs")
        shutil.copytree(ROOT / "examples" / name, tmp_path, ignore=litter, dirs_exist_ok=True)
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        runpy.run_path(script, run_name="__main__")

    return run


def test_tabular_sites(example, tmp_path):
    example("tabular_sites", "make_data.py")
    dasgd_node.simulate(topology="topology.yaml", out="out")
    assert summary(tmp_path / "out")["test_accuracy"] >= 0.95
    truth = [line.split(",")[-1] for line in (tmp_path / "data/test.csv").read_text().splitlines()]
    assert dasgd_node.predict("out/coast", "data/new.csv") == truth[1:6]


@pytest.mark.long
def test_image_folders_that_lack_classes_end_within_a_point_of_scikit_learn(example, tmp_path):
    def pixels(pattern):
        files = sorted(tmp_path.glob(f"data/{pattern}/*/*.png"))
        images = np.array([np.asarray(Image.open(file)).ravel() / 255 for file in files])
        return images, [file.parent.name for file in files]

    example("image_folders", "make_data.py")
    cameras = [{"id": name, "data": {"path": f"data/{name}"}} for name in ("door", "gate", "yard")]
    settings = {"graph": "ring", "traffic": "auto", "epochs": 8, "batch_size": 16}
    dasgd_node.simulate(topology="topology.yaml", out="out", peers=cameras, **settings)
    images, truth = pixels("test")
    theirs = MLPClassifier(random_state=0, max_iter=600).fit(*pixels("[dgy]*")).score(images, truth)
    ours = np.mean(np.array(dasgd_node.predict("out/door", "data/test")) == truth)
    print(f"cnn: {ours:.2%}, scikit-learn {theirs:.2%}")
    assert ours > theirs - 0.01


def test_fine_tuning_trains_and_sends_only_the_last_layer(example, tmp_path):
    torch.manual_seed(0)
    start = torchvision.models.resnet18().state_dict()
    torch.save(start, tmp_path / "start.pt")
    for site, colours in (("a", ["red", "blue"]), ("b", ["blue", "lime"])):
        for number in range(40):
            colour = colours[number % 2]
            write_image(tmp_path / site / colour / f"{number}.png", colour)
    example("fine_tuning", "train.py", "a", "b", "--weights=start.pt", "--size=16", "--epochs=8")
    end = dasgd_node.load_model("runs/first/n0").state_dict()
    assert [n for n in end if not torch.equal(end[n], start[n])] == ["fc.weight", "fc.bias"]
    assert dasgd_node.predict("runs/first/n0", ["b/lime/1.png", "a/red/0.png"]) == ["lime", "red"]
    assert summary(tmp_path / "runs/first")["bytes_sent"] < 4e6


def test_text(example, capsys):
    example("text", "train.py")
    printed = capsys.readouterr().out
    assert "accuracy 100.0%" in printed
    assert "lovely: liked" in printed and "broken: disliked" in printed
