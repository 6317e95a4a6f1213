"""Tests that run inside another trainer's code are collected only where that trainer is installed."""

from importlib.util import find_spec

collect_ignore = [] if find_spec("verl") else ["test_verl.py"]


def pytest_collection_modifyitems(config, items):
    if not find_spec("skyrl"):
        config.hook.pytest_deselected(items=[item for item in items if "skyrl" in item.fixturenames])
        items[:] = [item for item in items if "skyrl" not in item.fixturenames]
