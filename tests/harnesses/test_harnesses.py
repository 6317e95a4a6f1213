"""Starts the tests of `isolated.py` where no harness can reach a network."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.tools import TOOLS, require

ISOLATED = Path(__file__).parents[2] / "scripts" / "isolated.sh"


@pytest.mark.vllm
@pytest.mark.extra_models
@pytest.mark.timeout(1800)
def test_the_real_harnesses_with_only_loopback(tmp_path):
    require(TOOLS / "harnesses" / "ready")
    require(TOOLS / "clients" / "ready")
    tests = [
        sys.executable,
        "-m",
        "pytest",
        "--tb=short",
        "--basetemp",
        tmp_path,
        Path(__file__).with_name("isolated.py"),
    ]
    assert subprocess.run([ISOLATED, *tests]).returncode == 0
