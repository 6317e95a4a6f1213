"""pytest fixtures for code that uses rollq. Enable them with `pytest_plugins = ["rollq.testing"]`."""

import os
import time
from collections.abc import Iterator

import pytest

from rollq.client.sync import SyncClient
from rollq.local.fleet import local_fleet
from rollq_schemas.errors import WaitTimeout

_QUEUE = "test"
_START_SECONDS = 60


@pytest.fixture
def rollq_worker_args() -> list[str]:
    """Override it to give the simulated worker options of `rollq worker`, such as `--sim-experts 4x2x8`."""
    return []


@pytest.fixture
def rollq_client(rollq_worker_args: list[str], monkeypatch: pytest.MonkeyPatch) -> Iterator[SyncClient]:
    """A client of an empty queue with a simulated worker. During the test, `Client()` reaches it too."""
    # The developer's own settings must neither shape this worker nor lead a test to a real fleet.
    for name in [name for name in os.environ if name.startswith("ROLLQ_")]:
        monkeypatch.delenv(name)
    with local_fleet(None, _QUEUE, ["--engine", "sim", *rollq_worker_args]) as fleet:
        monkeypatch.setenv("ROLLQ_REDIS", fleet.url)
        monkeypatch.setenv("ROLLQ_QUEUE", _QUEUE)
        with SyncClient(fleet.url, _QUEUE) as client:
            deadline = time.monotonic() + _START_SECONDS
            while obstacle := client.status().obstacle:
                fleet.check()
                if time.monotonic() > deadline:
                    raise WaitTimeout(f"the simulated worker was not ready after {_START_SECONDS} s: {obstacle}")
                time.sleep(0.02)
            yield client
