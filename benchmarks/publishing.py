"""The trainer's side of a delta, on a model of over 1 GB. It needs no vLLM, and uses a GPU if there is one."""

import contextlib
import copy
import ctypes
import gc
import os
import shutil

import psutil
import torch
import transformers

from benchmarks.harness import Timer, alternate, bench, ratios, sized, spread
from benchmarks.large_model import change_values, large_model
from benchmarks.probes import Probe

ROUNDS = sized(5, 1)
ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"


@contextlib.contextmanager
def on_cores(cores):
    """Linux keeps an affinity for each thread."""

    def allow(allowed):
        for thread in psutil.Process().threads():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, allowed)

    before = os.sched_getaffinity(0)
    allow(cores)
    try:
        yield
    finally:
        allow(before)


async def compare(b, model):
    """No worker runs, because real ones have cores of their own. Both sides write to the same disk."""
    rounded = model if model.dtype == torch.bfloat16 else copy.deepcopy(model).bfloat16()
    size, cores, gpu_peaks = 2 * model.num_parameters(), sorted(os.sched_getaffinity(0)), []

    async def publish():
        await b.client.publish_model(model, b.folder / "run", delta=True, dtype="bfloat16", wait=False)

    async def save(_):
        with Timer() as timer:
            rounded.save_pretrained(b.folder / "saved")
        shutil.rmtree(b.folder / "saved")
        return timer.seconds

    def publishing_on(count):
        async def side(number):
            change_values(model, number)
            if ON_GPU:
                torch.cuda.synchronize()
                torch.cuda.reset_peak_memory_stats()
            with on_cores(cores[:count]), Timer() as timer:
                await publish()
            assert (await b.client.status()).publications[0].kind == "delta"
            if ON_GPU:
                gpu_peaks.append(torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated())
            return timer.seconds

        return side

    # Memory that earlier models have left to the allocator would hide what this one takes.
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    probe = Probe()
    with Timer() as first:
        await publish()
    await publishing_on(len(cores))(0)
    memory = probe.stop()
    counts = sorted({1, min(2, len(cores)), len(cores)})
    times = await alternate({"save": save} | {count: publishing_on(count) for count in counts}, ROUNDS)
    ours = times[len(cores)]
    seconds = f"{spread(ours)} against {spread(times['save'])} s"
    yield "publish_model / save_pretrained in bfloat16", f"{spread(ratios(ours, times['save']))}; {seconds}"
    if 2 in times:
        yield "speed on two cores / on one", spread(ratios(times[1], times[2]))
    yield f"GB of bfloat16 a second, on {len(cores)} cores", spread([size / 1e9 / one for one in ours])
    yield "seconds of the first call, which writes a whole checkpoint", f"{first.seconds:.2f}"
    yield "extra host memory / one served copy", f"{memory / size:.2f}"
    if ON_GPU:
        yield "extra GPU memory during a call, in MB", f"{max(gpu_peaks) / 1e6:.0f}"


async def publishing():
    """publish_model(delta=True, wait=False) after a step that changes 1% of the values."""
    transformers.logging.disable_progress_bar()
    for kind in ("moe", "dense"):
        for dtype in ("bfloat16", "float32"):
            async with bench() as b:
                async for label, figure in compare(b, large_model(kind, getattr(torch, dtype), DEVICE)):
                    yield f"{kind} in {dtype}, {label}", figure
