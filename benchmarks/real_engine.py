"""Real vLLM: through rollq, called directly, and behind its HTTP server. The three engines take turns.

BENCH_DENSE and BENCH_MOE choose other models, BENCH_SCALE multiplies the work, and BENCH_FLAGS adds engine flags.
"""

import asyncio
import base64
import io
import os
import shlex
import sys
import uuid

import aiohttp
import numpy as np
import psutil
import torch

from benchmarks.harness import Timer, alternate, bench, cpu_seconds, ratios, spread
from benchmarks.queue_speed import from_rates
from rollq import Job, Sampling
from rollq_worker.control import sources
from tests.support.models import make_model, save_model
from tests.support.servers import free_port
from tests.support.vllm_flags import SMOLLM
from tests.support.waiting import until

GROUP = 8
SCALE = int(os.environ.get("BENCH_SCALE", "1"))
ON_GPU = torch.cuda.is_available()
SLOTS = 256 if ON_GPU else 32


def dense_model():
    """A folder, because vLLM itself takes no Hub id with a commit."""
    return str(sources.fetch(os.environ.get("BENCH_DENSE", SMOLLM), None, None, sources.MODEL_FILES).folder)


def workload(seed, groups):
    """The same on every side, and new to each engine's prefix cache."""
    random = np.random.default_rng(seed)
    lengths = np.clip(random.lognormal(np.log(28), 0.7, groups), 4, 128).astype(int) * SCALE
    return [(random.integers(10, 250, 48).tolist(), int(length)) for length in lengths]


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


def start_directly(model, flags):
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser
    from vllm.v1.engine.async_llm import AsyncLLM

    parsed = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(
        ["--model", model, "--disable-log-stats", *flags]
    )
    return AsyncLLM.from_engine_args(AsyncEngineArgs.from_cli_args(parsed))


async def call_directly(llm, prompt, length):
    from vllm.inputs import tokens_input
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    lean = {"logprobs": 0, "flat_logprobs": True, "detokenize": False, "output_kind": RequestOutputKind.FINAL_ONLY}
    params = SamplingParams(n=GROUP, max_tokens=length, ignore_eos=True, **lean)
    (final,) = [output async for output in llm.generate(tokens_input(prompt), params, uuid.uuid4().hex)]
    return sum(len(np.array(list(output.logprobs.logprobs), np.float32)) for output in final.outputs)


async def call_over_http(session, url, prompt, length):
    params = {"n": GROUP, "max_tokens": length, "ignore_eos": True, "logprobs": 0, "detokenize": False}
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
    set_up_vllm()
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
    """The ids of the processes that work for rollq outside the engine."""
    worker = await b.fleet.spawn(b.client, *flags, engine="vllm", model=model)
    reapers = [child.pid for child in psutil.Process(worker.process.pid).children() if "reaper" in str(child.cmdline())]
    return worker.process.pid, *reapers, b.server.process.pid


def side(groups, run, *pids):
    async def measure(seed):
        work, before = workload(seed, groups), sum(map(cpu_seconds, (None, *pids)))
        with Timer() as timer:
            tokens = sum(await run(work))
        assert tokens == GROUP * sum(length for _, length in work)
        return tokens / timer.seconds, (sum(map(cpu_seconds, (None, *pids))) - before) / tokens * 1e6

    return measure


def over_http(session, url):
    return lambda work: asyncio.gather(*(call_over_http(session, url, *group) for group in work))


def rows_of(figures):
    """The first side is rollq's."""
    rates, cpu = ({name: [row[at] for row in rows] for name, rows in figures.items()} for at in (0, 1))
    ours, *peers = rates
    return [
        from_rates(rates, "tokens a second"),
        *((f"{ours} / {peer}", spread(ratios(rates[ours], rates[peer]))) for peer in peers),
        from_rates(cpu, "microseconds of CPU a token outside the engine"),
    ]


async def compare(b, model, moe, groups):
    flags = engine_flags(moe)
    http, url = start_server(b, model, flags)
    async with http_session() as session:
        # On a GPU, engines that start together measure each other's memory.
        if ON_GPU:
            await until_healthy(session, http, url)
        pids = await start_worker(b, model, flags)
        llm = start_directly(model, flags)
        await until_healthy(session, http, url)

        async def through_rollq(work):
            jobs = [Job(prompt=prompt, sampling=Sampling(max_tokens=n, ignore_eos=True), n=GROUP) for prompt, n in work]
            results = await (await b.client.submit(jobs)).results()
            assert all((rollout.experts is not None) == moe for result in results for rollout in result.rollouts)
            return [len(rollout.logprobs) for result in results for rollout in result.rollouts]

        sides = {
            "rollq": side(groups, through_rollq, *pids),
            "direct": side(groups, lambda work: asyncio.gather(*(call_directly(llm, *group) for group in work))),
            "HTTP": side(groups, over_http(session, url), http.process.pid),
        }
        try:
            return rows_of(await alternate(sides, 11 if moe else 5))
        finally:
            llm.output_handler.cancel()
            llm.shutdown()


async def compare_token_routes(b, model, moe, groups):
    flags, port = engine_flags(moe), free_port()
    http, url = start_server(b, model, flags)
    command = [sys.executable, "-m", "rollq", "gateway", "--redis", b.server.url, "--queue", b.client.queue]
    ours = b.fleet.run([*command, "--port", port])
    async with http_session() as session:
        await until_healthy(session, http, url)
        pids = await start_worker(b, model, flags)
        sides = {
            "gateway": side(groups, over_http(session, f"http://127.0.0.1:{port}"), ours.process.pid, *pids),
            "vLLM's server": side(groups, over_http(session, url), http.process.pid),
        }
        return rows_of(await alternate(sides, 11 if moe else 5))


def moe_model(b):
    return os.environ.get("BENCH_MOE") or str(save_model(make_model("moe", 0), b.folder / "moe"))


async def dense():
    """SmolLM2-135M, groups of 8 with uneven lengths, logprobs on."""
    async with bench() as b:
        model = dense_model()
        for row in await compare(b, model, False, SLOTS * 2 // GROUP):
            yield row


async def moe():
    """A small random Qwen3-MoE with experts. Its steps are so short that any overhead shows."""
    async with bench() as b:
        for row in await compare(b, moe_model(b), True, SLOTS * 12 // GROUP):
            yield row


async def token_route():
    """The token route, through the gateway and on vLLM's own server, with the work of `dense` and of `moe`."""
    for is_moe in (True, False):
        async with bench() as b:
            model, groups = (moe_model(b), SLOTS * 12 // GROUP) if is_moe else (dense_model(), SLOTS * 2 // GROUP)
            for label, figure in await compare_token_routes(b, model, is_moe, groups):
                yield f"{'MoE' if is_moe else 'dense'}, {label}", figure
