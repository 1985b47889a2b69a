import gc
import os

import pytest
from hypothesis import settings

# Tests run side by side, and their models are too small to gain from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
# A mirror may ask for a longer timeout than the Hub's HTTP client can wait for.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "600"
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.harness")


def pytest_collection_finish():
    """Every full collection of garbage would else walk all the libraries that tests import."""
    gc.freeze()


@pytest.fixture(autouse=True)
def own_tally(tmp_path_factory, monkeypatch):
    """No test adds to the privacy tally of whoever runs it."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))


@pytest.fixture
def devices(tmp_path):
    """Makes a network of `dasgd node` processes from a topology, and kills what is left."""
    from tests.harness import Devices

    made = []

    def make(document, folder=tmp_path):
        made.append(Devices(folder, document))
        return made[-1]

    yield make
    for network in made:
        network.close()
        for peer in network.processes:
            print(f"--- {peer}\n{network.log(peer)}")
