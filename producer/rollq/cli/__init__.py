"""The `rollq` command."""

import os
import sys


def main() -> None:
    if sys.argv[1:2] == ["worker"]:
        # The arguments go on before any parser sees them, so that a lone -- and --help reach the worker as they are.
        os.execv(sys.executable, [sys.executable, "-m", "rollq_worker", *sys.argv[2:]])
    from rollq.cli.app import run_app

    run_app()
