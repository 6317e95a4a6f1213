"""`python -m rollq_worker`, which `rollq worker` and `rollq run` start."""

import asyncio
import sys

from rollq_schemas.errors import RollqError
from rollq_schemas.text import describe
from rollq_worker.host.replicas import gpu_sets, run_replicas  # noqa: F401  # SEAM: host.replicas -> __main__
from rollq_worker.settings import StartupError, load_settings


def main() -> int:
    try:
        settings = load_settings(sys.argv[1:])
        if settings.replicas > 1:
            return run_replicas(settings)
        try:
            import uvloop
            from arq.worker import Worker
        except ImportError:
            raise StartupError("a worker needs arq: install rollq with its `gpu`, `cpu` or `worker` extra") from None
        from rollq_worker.host.arq_worker import build

        asyncio.set_event_loop(uvloop.new_event_loop())
        Worker(**build(settings)).run()
    except RollqError as error:
        print(f"rollq worker: {describe(error)}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
