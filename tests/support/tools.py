"""Programs that `make setup` installs from conda-forge, where a conda client is at hand."""

import os
import sys
from pathlib import Path

import pytest

TOOLS = Path(sys.prefix) / "tools"

# The machine's own redis-server comes first, if it has one.
os.environ["PATH"] += f"{os.pathsep}{TOOLS / 'redis7' / 'bin'}"


def require(path):
    if not path.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            f"{path} is missing; install micromamba, then run scripts/setup.sh"
        )
    return path
