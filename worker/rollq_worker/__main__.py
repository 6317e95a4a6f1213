"""`python -m rollq_worker`, which `rollq worker` and `rollq run` start.

It runs one worker, or with `--replicas N` one process of its own kind for each set of GPUs on this node.
"""

import asyncio
import os
import shutil
import signal
import subprocess
import sys

from msgspec.structs import replace

from rollq_schemas.errors import RedisUnavailable, RollqError
from rollq_schemas.runtime.reaper import Reaper, make_scratch
from rollq_schemas.text import describe
from rollq_worker.settings import Settings, StartupError, load_settings

# After its grace period, a replica has this long to requeue its jobs and close its engine.
_SHUTDOWN_SECONDS = 60.0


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
        # Status 2 tells a supervisor that another try is of no use, but Redis may only be restarting.
        return 1 if isinstance(error, RedisUnavailable) else 2
    return 0


def gpu_sets(replicas: int) -> list[str | None]:
    """Each replica's CUDA_VISIBLE_DEVICES, or None on a machine without GPUs."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        gpus = [gpu.strip() for gpu in visible.split(",") if gpu.strip()]
    elif shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        listed = subprocess.run(query, capture_output=True, text=True, timeout=60, check=False)
        gpus = listed.stdout.split() if listed.returncode == 0 else []
    else:
        gpus = []
    if not gpus:
        return [None] * replicas
    size, left_over = divmod(len(gpus), replicas)
    if left_over:
        raise StartupError(
            f"{len(gpus)} GPUs cannot be shared evenly by {replicas} replicas; "
            "change --replicas or CUDA_VISIBLE_DEVICES"
        )
    return [",".join(gpus[start : start + size]) for start in range(0, len(gpus), size)]


def run_replicas(settings: Settings) -> int:
    """Returns when all have ended, non-zero if any failed. The others serve on when one fails."""
    shares, children = gpu_sets(settings.replicas), []
    # The replicas share one cache, so that the node downloads the model and each update once.
    scratch = make_scratch("rollq-weights-")
    reaper = Reaper(settings.grace + _SHUTDOWN_SECONDS, scratch)
    settings = replace(settings, weights_dir=settings.weights_dir or scratch)
    for index, gpus in enumerate(shares):
        environment = os.environ | settings.replica(index).as_environment()
        if gpus is not None:
            environment["CUDA_VISIBLE_DEVICES"] = gpus
        children.append(reaper.spawn([sys.executable, "-m", "rollq_worker"], env=environment))

    def pass_on(number: int, _frame: object) -> None:
        for child in children:
            child.send_signal(number)

    signal.signal(signal.SIGTERM, pass_on)
    signal.signal(signal.SIGINT, pass_on)
    statuses = [child.wait() for child in children]
    reaper.close()
    return int(any(statuses))


if __name__ == "__main__":
    sys.exit(main())
