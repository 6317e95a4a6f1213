import os
import shutil
from pathlib import Path

import pytest

from rollq import Client
from tests.support.audit import CHECKPOINT
from tests.support.servers import RedisServer
from tests.support.workers import Fleet, python_path

# A developer's own fleet must never be a test's default.
for name in [name for name in os.environ if name.startswith("ROLLQ_")]:
    del os.environ[name]

# Tests start hundreds of Python processes, and with this set each would compile rollq's source anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# The tests run side by side, so the threads of torch and numpy would only spin while they wait for a core.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["PYTHONPATH"] = python_path(Path(__file__).parent / "support" / "startup")

# The fixtures that hold engines, and the group of the tests that share them. The longest group comes first.
_SHARED_ENGINES = {
    **dict.fromkeys(("dense", "moe", "rig", "chatting"), "rebuild"),
    **dict.fromkeys(("official_dense", "official_moe"), "official"),
    "pair": "pair",
}


def _group_of(item):
    """Tests of one group run in one process, so that they share its fixtures. The others go wherever there is room."""
    if engines := [group for fixture, group in _SHARED_ENGINES.items() if fixture in item.fixturenames]:
        return engines[0]
    return None if item.path.parent.name in ("vllm", "benchmarks") else item.nodeid.partition("::")[0]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The longest work starts first, so that no process is left alone with it at the end."""
    order = [*dict.fromkeys(_SHARED_ENGINES.values()), None]
    items.sort(key=lambda item: order.index(group) if (group := _group_of(item)) in order else len(order))
    for item in items:
        if group := _group_of(item):
            item.add_marker(pytest.mark.xdist_group(group))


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
