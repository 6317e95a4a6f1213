"""Other projects' unmodified trainers, each in its own environment, on real vLLM. `make test-trainers` runs these."""

import socket

import pytest


@pytest.fixture(scope="session", autouse=True)
def only_loopback():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run these tests through scripts/isolated.sh"


@pytest.fixture
def home(tmp_path):
    """A trainer's `HOME`. Unless Ray finds this file there, it asks the clouds' metadata addresses when it starts."""
    (folder := tmp_path / "home").mkdir()
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return folder
