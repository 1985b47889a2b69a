from contextlib import closing

import pytest

from tests.deploy.hosts import Hosts


@pytest.fixture
def hosts(tmp_path):
    with closing(Hosts(tmp_path)) as made:
        made.open()
        yield made
