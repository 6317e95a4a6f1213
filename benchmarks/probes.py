"""Workers and a client that measure from the inside, each as a process of its own."""

import asyncio
import contextlib
import json
import re
import signal
import sys
import time
import uuid
from pathlib import Path

import numpy as np
import uvloop
from arq.worker import Worker

from rollq import Client, Job, Sampling
from rollq_worker.host.arq_worker import build
from rollq_worker.jobs.outbox import Outbox
from rollq_worker.settings import load_settings

_TICK = 0.002


class Probe:
    """The longest stall of the event loop, and the peak of memory above what the process had at `reset`."""

    def __init__(self):
        self._watching = asyncio.create_task(self._watch())
        self.reset()

    def reset(self):
        Path("/proc/self/clear_refs").write_text("5")
        self._stall, self._idle, self._cpu = 0.0, _memory("VmRSS"), time.process_time()

    def report(self, **more):
        figures = {"stall": self._stall, "peak": _memory("VmHWM") - self._idle, "cpu": time.process_time() - self._cpu}
        print("figures", json.dumps(figures | more), flush=True)

    def stop(self):
        """Returns the peak."""
        self._watching.cancel()
        return _memory("VmHWM") - self._idle

    async def _watch(self):
        while True:
            before = time.perf_counter()
            await asyncio.sleep(_TICK)
            self._stall = max(self._stall, time.perf_counter() - before - _TICK)


def _memory(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def hold_results(count):
    """The simulated engine makes experts a sample at a time. A real one may hand over all groups at once."""
    held, send = [], Outbox._send

    def send_together(outbox, ending):
        held.append(ending)
        if len(held) == count or ending.claim.n == 1:
            while held:
                send(outbox, held.pop(0))

    Outbox._send = send_together


def worker(together, *flags):
    """SIGUSR2 makes it report, and begin anew."""
    hold_results(int(together))

    async def start(_):
        probe = Probe()
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR2, lambda: (probe.report(), probe.reset()))

    _run_worker(flags, start)


def _run_worker(flags, on_startup):
    asyncio.set_event_loop(uvloop.new_event_loop())
    Worker(**build(load_settings(flags), on_startup=on_startup)).run()


async def _call_directly(llm, prompt, length, n):
    from vllm.inputs import tokens_input
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    lean = {"logprobs": 0, "flat_logprobs": True, "detokenize": False, "output_kind": RequestOutputKind.FINAL_ONLY}
    params = SamplingParams(n=n, max_tokens=length, ignore_eos=True, **lean)
    (final,) = [output async for output in llm.generate(tokens_input(prompt), params, uuid.uuid4().hex)]
    return sum(len(np.array(list(output.logprobs.logprobs), np.float32)) for output in final.outputs)


def lending_worker(socket, *flags):
    """A vLLM worker that lends its `AsyncLLM` out. A line of JSON on the socket lists groups to generate directly.

    The answer is the tokens of each. An empty list empties the prefix cache.
    """

    async def start(ctx):
        async def serve(reader, writer):
            with contextlib.closing(writer):
                engine, work = ctx["rollq_worker"].host.engine, json.loads(await reader.readline())
                if not work:
                    await engine.reset_prefix_cache()
                tokens = await asyncio.gather(*(_call_directly(engine.llm, *group) for group in work))
                writer.write(json.dumps(tokens).encode())

        ctx["lending"] = await asyncio.start_unix_server(serve, socket, limit=1 << 28)

    _run_worker(flags, start)


async def client(url, groups, n, prompt, tokens, keeps):
    """The jobs are submitted to a paused queue, so that they start, and end, in one step."""
    async with Client(url, "bench") as client:
        await client.generate([range(1000)], Sampling(max_tokens=1))
        probe, began, kept, size = Probe(), time.monotonic(), [], 0
        await client.pause()
        sampling = Sampling(max_tokens=tokens)
        batch = await client.submit([Job(prompt=range(i, i + prompt), sampling=sampling, n=n) for i in range(groups)])
        await client.resume()
        async for result in batch:
            assert (result.status, result.attempts) == ("done", 1), result.error
            size += sum(r.experts.nbytes + r.token_ids.nbytes + r.logprobs.nbytes for r in result.rollouts)
            kept += [result] * keeps
        probe.report(size=size, seconds=time.monotonic() - began)
        await client.purge()


if __name__ == "__main__":
    role, *arguments = sys.argv[1:]
    if role == "client":
        asyncio.run(client(arguments[0], *map(int, arguments[1:])))
    else:
        {"worker": worker, "lending-worker": lending_worker}[role](*arguments)
