"""The user's own Datasets, streams and DataLoaders."""

import os
import textwrap

import numpy as np
import psutil
import pytest
import torch
from torch.utils import data

from dasgd_node.data.batches import BatchSampler, in_chunks
from dasgd_node.data.datasets import given_source
from dasgd_node.errors import InputError
from tests.harness import ring, summary


def noisy_dataset(fails_at=None):
    class Noisy(data.Dataset):
        """Defined here, as in a notebook, where plain pickle cannot find it."""

        def __len__(self):
            return 40

        def __getitem__(self, row):
            print("reading", row)
            if row == fails_at:
                raise OSError("the disk is gone")
            return torch.rand(2) + np.random.rand() + row, os.getpid(), row % 2

    return Noisy()


def train_of(given, **options):
    return given_source(given, **options).open({}).train


def test_workers_give_the_batches_of_the_node_itself_in_any_order():
    before = set(psutil.Process().children())
    source = given_source(data.DataLoader(noisy_dataset(), num_workers=2))
    parallel, rows = source.open({}).train, np.arange(40)
    ours, theirs = (BatchSampler(e, rows, 8, seed=1) for e in (train_of(noisy_dataset()), parallel))
    readers = set()
    for iteration in (0, 1, 2, 9, 10, 1, 1):
        batch = theirs[iteration]
        assert torch.equal(ours[iteration].args[0], batch.args[0])
        readers.update(batch.args[1].tolist())
        if iteration == 9:
            chunks = in_chunks(parallel, rows, 16)
            assert [label for b in chunks for label in b.target.tolist()] == [0, 1] * 20
    assert len(readers) == 2 and os.getpid() not in readers
    source.close()
    assert set(psutil.Process().children()) <= before


def test_a_failure_in_a_worker_is_reported_with_its_cause():
    source = given_source(noisy_dataset(fails_at=3), workers=1)
    with pytest.raises(InputError, match="OSError: the disk is gone"):
        list(in_chunks(source.open({}).train, np.arange(8), 2))
    source.close()


def test_a_dataloader_with_two_workers_trains_while_grpc_is_live(devices, tmp_path):
    task = """
        import os, pathlib, torch

        class Points(torch.utils.data.Dataset):
            def __init__(self, seed):
                self.points = torch.randn(300, 2, generator=torch.Generator().manual_seed(seed))

            def __len__(self):
                return len(self.points)

            def __getitem__(self, row):
                return self.points[row], int(self.points[row].sum() > 0)

        def started(number):
            pathlib.Path(__file__).with_name(f"worker-{os.getpid()}").touch()

        def load(index, count):
            workers = 2 if index == 0 else 0
            return torch.utils.data.DataLoader(
                Points(index), num_workers=workers, worker_init_fn=started
            )
    """
    (tmp_path / "task.py").write_text(textwrap.dedent(task))
    pair = devices(ring(2, data={"factory": "task:load"}, training={"epochs": 4}))
    pair.start()
    assert pair.wait() == [0, 0]
    assert summary(pair.out / "n0")["test_accuracy"] > 0.9
    workers = [int(path.name.split("-")[1]) for path in tmp_path.glob("worker-*")]
    assert len(workers) == 2 and not any(map(psutil.pid_exists, workers))


def test_an_endless_stream_is_read_once_up_to_its_limit():
    class Counting(data.IterableDataset):
        def __iter__(self):
            for number in range(10**12):
                yield {"x": torch.full((3,), float(number)), "label": number % 2}

    examples = train_of(Counting(), limit=50)
    assert len(examples) == 50
    assert examples.take(np.array([49, 2]), True)["x"][:, 0].tolist() == [49, 2]


def test_a_dataset_larger_than_memory_is_read_only_where_a_batch_needs_it():
    class Huge(data.Dataset):
        reads = 0

        def __len__(self):
            return 1_000_000

        def __getitem__(self, row):
            self.reads += 1
            return torch.zeros(250_000), row % 2

    BatchSampler(train_of(huge := Huge()), np.arange(len(huge)), 4, seed=0)[7]
    assert huge.reads == 4


def test_a_loader_keeps_its_subset_and_its_collate_function():
    pairs = [(number, 0) for number in range(10)]
    sampler = data.SubsetRandomSampler([7, 2, 5])
    examples = train_of(data.DataLoader(pairs, sampler=sampler, collate_fn=dict))
    assert examples.take(np.arange(len(examples)), True) == {2: 0, 5: 0, 7: 0}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (None, "data must be a Dataset"),
        (torch.zeros(3, 2), "not Tensor"),
        ((np.zeros(3), np.zeros(2)), "differ in length"),
        (data.DataLoader([1], batch_size=None), "whole batches"),
        (data.DataLoader([1], sampler=data.WeightedRandomSampler([1], 1)), "weights in the loss"),
    ],
)
def test_data_that_would_be_misused_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        given_source(given)
