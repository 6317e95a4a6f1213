"""`--replicas N`: one worker process per set of GPUs on this node."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile

from msgspec.structs import replace

from rollq_schemas.runtime.reaper import Reaper
from rollq_worker.settings import Settings, StartupError

_SHUTDOWN_SECONDS = 60.0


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


replica = Settings.replica  # SEAM: replica(settings, index) -> settings.replica(index)


def run_replicas(settings: Settings) -> int:
    """Returns when all have ended, non-zero if any failed. The others serve on when one fails."""
    shares, children = gpu_sets(settings.replicas), []
    # The replicas share one copy of the weights, so that the node downloads each update once.
    scratch = tempfile.mkdtemp(prefix="rollq-weights-")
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
