import os
import shutil

import pytest

from rollq import Client
from tests.support.audit import CHECKPOINT
from tests.support.servers import RedisServer
from tests.support.workers import Fleet

# A developer's own fleet must never be a test's default.
for name in [name for name in os.environ if name.startswith("ROLLQ_")]:
    del os.environ[name]

# These start engines of their own, so they need not be in the process that has the shared ones.
_WITH_OWN_ENGINES = ("test_drop_in_fleet.py", "test_families.py", "test_parallel.py")
_BENCHMARKS_WITH_THE_ENGINES = ("[prefill]", "[router]", "[dense]", "[moe]", "[weights]")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Two processes take about half the work each, and run it in the usual order."""
    for item in items:
        shares_engines = item.path.parent.name == "vllm" and item.path.name not in _WITH_OWN_ENGINES
        evens_out = item.path.parent.name == "benchmarks" and item.name.endswith(_BENCHMARKS_WITH_THE_ENGINES)
        item.add_marker(pytest.mark.xdist_group("engines" if shares_engines or evens_out else "rest"))


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    options = ("--save", "", "--appendonly", "yes", "--appendfsync", "no")
    with RedisServer(tmp_path_factory.mktemp("redis"), *options) as server:
        yield server


@pytest.fixture
def server(shared_server):
    """A real Redis. Modules that break it override this with one of their own."""
    return shared_server


@pytest.fixture
def queue():
    return f"test-{os.urandom(4).hex()}"


@pytest.fixture
async def client(server, queue):
    async with Client(server.url, queue) as client:
        yield client


@pytest.fixture
async def fleet(server, queue, tmp_path):
    async with Fleet(server.url, queue, tmp_path) as fleet:
        yield fleet


@pytest.fixture
def checkpoint(tmp_path):
    """A folder that the simulated engine accepts as weights or as an adapter."""
    return shutil.copytree(CHECKPOINT, tmp_path / "checkpoint")
