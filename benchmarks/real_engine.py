"""Real vLLM: through rollq, called directly, and behind its HTTP server, in many short paired rounds.

BENCH_DENSE and BENCH_MOE choose other models, BENCH_SCALE multiplies the work, and BENCH_FLAGS adds engine flags.
"""

import asyncio
import base64
import io
import json
import os
import shlex
import sys

import aiohttp
import numpy as np
import torch

from benchmarks.harness import IMPORTS, TINY, Timer, alternate, bench, cpu_seconds, halted, interval, ratios, sized
from benchmarks.queue_speed import from_rates
from rollq import Job, Sampling
from rollq_worker.control import sources
from tests.support.models import make_model, save_model
from tests.support.servers import free_port
from tests.support.vllm_flags import ENVIRONMENT, SMOLLM
from tests.support.waiting import until

GROUP = 8
SCALE = int(os.environ.get("BENCH_SCALE", "1"))
ON_GPU = torch.cuda.is_available()
SLOTS = 256 if ON_GPU else 32


def dense_model(b):
    """A folder, because vLLM itself takes no Hub id with a commit."""
    if TINY:
        return str(save_model(make_model("dense", 0).bfloat16(), b.folder / "dense"))
    return str(sources.fetch(os.environ.get("BENCH_DENSE", SMOLLM), None, sources.MODEL_FILES).folder)


def moe_model(b):
    return os.environ.get("BENCH_MOE") or str(save_model(make_model("moe", 0), b.folder / "moe"))


def workload(seed, moe):
    """The same on every side. There are more samples than slots, so refilling a slot is part of the work."""
    random = np.random.default_rng(seed)
    # The dense model makes about 100 tokens a second on a CPU, so only short rollouts give it many rounds.
    waves, prompt, median = (2, 48, 20) if moe or ON_GPU else (1.25, 4, 4)
    lengths = random.lognormal(np.log(median), 0.5, sized(int(waves * SLOTS / GROUP), 2))
    # rollq starts the longest first, so the other sides get that order too.
    lengths = sorted(np.clip(lengths, 2, 4 * median).astype(int) * SCALE, reverse=True)
    return [(random.integers(10, 250, prompt).tolist(), int(length), GROUP) for length in lengths]


def engine_flags(moe):
    flags = ["--max-model-len", str(256 * SCALE), "--max-num-seqs", str(SLOTS), "--gpu-memory-utilization", "0.28"]
    flags += ["--logprobs-mode", "processed_logprobs", *(["--enable-return-routed-experts"] if moe else [])]
    if not ON_GPU:
        flags += ["--enforce-eager", "--no-enable-chunked-prefill", "--kv-cache-memory-bytes", "1G"]
        flags += ["--dtype", "float32"]  # Many CPUs emulate bfloat16, several times slower.
    return flags + shlex.split(os.environ.get("BENCH_FLAGS", ""))


def set_up_vllm():
    os.environ.update(VLLM_LOGGING_LEVEL="ERROR", VLLM_NO_USAGE_STATS="1", VLLM_WORKER_MULTIPROC_METHOD="spawn")
    if not ON_GPU:
        os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", TORCHDYNAMO_DISABLE="1")
    if TINY:
        # The model then runs in the engine core's process, which saves one import of vLLM.
        os.environ.update(ENVIRONMENT)


async def call_over_http(session, url, prompt, length, n):
    params = {"n": n, "max_tokens": length, "ignore_eos": True, "logprobs": 0, "detokenize": False}
    async with session.post(
        f"{url}/inference/v1/generate", json={"token_ids": prompt, "sampling_params": params}
    ) as reply:
        assert reply.ok, await reply.text()
        choices = (await reply.json())["choices"]
    for choice in choices:
        if choice.get("routed_experts"):
            np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
    return sum(len(np.array([entry["logprob"] for entry in choice["logprobs"]["content"]])) for choice in choices)


def start_server(b, model, flags):
    port = free_port()
    serve = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", model, "--enable-scale-out"]
    process = b.fleet.run([*serve, "--host", "127.0.0.1", "--port", port, "--disable-uvicorn-access-log", *flags])
    return process, f"http://127.0.0.1:{port}"


def http_session():
    # A side's connections lie idle during the other's turn, and a server may close one just as it is used again.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=1)
    return aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=3600), connector=connector)


async def until_healthy(session, process, url):
    async def is_up():
        assert process.process.poll() is None, process.log
        try:
            async with session.get(f"{url}/health") as reply:
                return reply.ok
        except aiohttp.ClientError:
            await asyncio.sleep(1)

    await until(is_up, 1200)


async def start_worker(b, model, flags):
    """The worker, and a function that runs work on its `AsyncLLM` directly."""
    socket = b.folder / "engine.socket"
    command = [sys.executable, "-m", "benchmarks.probes", "lending-worker", socket, "--redis", b.server.url]
    # The lease must outlast the other side's turn, for which the worker or its Redis is halted.
    command += ["--queue", b.client.queue, "--model", model, "--name", "bench", "--grace", 0, "--lease", 600]
    worker = b.fleet.run([*command, "--", *flags], IMPORTS)
    await worker.joined(b.client, "bench", 1200)
    await until(socket.exists)

    async def directly(work):
        reader, writer = await asyncio.open_unix_connection(socket)
        writer.write(json.dumps(work).encode() + b"\n")
        answer = await reader.read()
        writer.close()
        assert answer, worker.log
        return json.loads(answer)

    return worker, directly


def through_client(client, moe):
    async def run(work):
        jobs = [Job(prompt=p, sampling=Sampling(max_tokens=length, ignore_eos=True), n=n) for p, length, n in work]
        results = await (await client.submit(jobs)).results()
        assert all((rollout.experts is not None) == moe for result in results for rollout in result.rollouts)
        return [len(rollout.logprobs) for result in results for rollout in result.rollouts]

    return run


def over_http(session, url):
    return lambda work: asyncio.gather(*(call_over_http(session, url, *group) for group in work))


def side(moe, run, busy, idle, empty_cache=None):
    """`busy` are the processes that work for this side outside the engine, and `idle` are halted during its turn."""

    def cpu():
        return cpu_seconds() + sum(cpu_seconds(one.process.pid) for one in busy)

    async def measure(seed):
        # Processes that were halted first catch up with their timers.
        await asyncio.sleep(0.03)
        if empty_cache:
            await empty_cache()
        work = workload(seed, moe)
        with halted(idle):
            before = cpu()
            with Timer() as timer:
                tokens = sum(await run(work))
            spent = cpu() - before
        assert tokens == sum(length * n for _, length, n in work)
        return tokens, timer.seconds, spent

    return measure


def rows_of(figures):
    """The last side is the one without rollq."""
    rates = {name: [tokens / seconds for tokens, seconds, _ in rounds] for name, rounds in figures.items()}
    # The kernel counts CPU in ticks, which are too coarse for one short round.
    totals = {name: np.sum(rounds, axis=0) for name, rounds in figures.items()}
    cpu = {name: [spent / tokens * 1e6] for name, (tokens, _, spent) in totals.items()}
    *ours, peer = rates
    return [
        from_rates(rates, "tokens a second"),
        *((f"{name} / {peer}", interval(ratios(rates[name], rates[peer]))) for name in ours),
        from_rates(cpu, "microseconds of CPU a token outside the engine"),
    ]


async def compare(b, model, moe, seconds):
    """Both sides use the worker's own engine.

    Two engines with the same arguments differ by where their memory and threads land. That lasts as long as they
    run, so no number of rounds averages it out. With Redis halted, the worker's own loops stand still.
    """
    set_up_vllm()
    worker, directly = await start_worker(b, model, engine_flags(moe))
    sides = {
        "rollq": side(moe, through_client(b.client, moe), [worker, b.server], [], lambda: directly([])),
        "direct": side(moe, directly, [worker], [b.server], lambda: directly([])),
    }
    return rows_of(await alternate(sides, 5, seconds))


async def compare_token_routes(b, model, moe, seconds):
    """vLLM's server has an engine of its own, so these intervals leave out how two engines differ."""
    set_up_vllm()
    flags, port = engine_flags(moe), free_port()
    server, url = start_server(b, model, flags)
    command = [sys.executable, "-m", "rollq", "gateway", "--redis", b.server.url, "--queue", b.client.queue]
    gateway = b.fleet.run([*command, "--port", port])
    async with http_session() as session:
        # On a GPU, engines that start together measure each other's memory.
        if ON_GPU:
            await until_healthy(session, server, url)
        worker, directly = await start_worker(b, model, flags)
        await until_healthy(session, server, url)
        ours, through_gateway = [worker, b.server], over_http(session, f"http://127.0.0.1:{port}")
        sides = {
            "gateway": side(moe, through_gateway, [gateway, *ours], [server], lambda: directly([])),
            "vLLM's server": side(moe, over_http(session, url), [server], [gateway, *ours]),
        }
        return rows_of(await alternate(sides, 5, seconds))


async def dense():
    """SmolLM2-135M, groups of 8 with uneven lengths, logprobs on."""
    async with bench() as b:
        for row in await compare(b, dense_model(b), False, 290):
            yield row


async def moe():
    """A small random Qwen3-MoE with experts. Its steps are so short that any overhead shows."""
    async with bench() as b:
        for row in await compare(b, moe_model(b), True, 300):
            yield row


async def token_route():
    """The gateway's token route, beside vLLM's own server, with the work of `moe` and of `dense`."""
    for is_moe in sized((True, False), [True]):
        async with bench() as b:
            model = moe_model(b) if is_moe else dense_model(b)
            for label, figure in await compare_token_routes(b, model, is_moe, 200):
                yield f"{'MoE' if is_moe else 'dense'}, {label}", figure
