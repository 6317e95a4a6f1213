"""Agents whose contexts do not fit the KV cache, on real vLLM."""

import asyncio
import json
import os

import transformers

from benchmarks.agent_work import BLOCK, context_tokens, even_agents, hashed_to, over_http, run_agents, through_rollq
from benchmarks.harness import alternate, bench, halted, ratios, sized, spread
from benchmarks.real_engine import ON_GPU, http_session, set_up_vllm, start_server, until_healthy
from rollq import Client
from rollq_worker.engines.sim.engine import SimEngine
from rollq_worker.settings import Settings
from tests.support.models import make_model, save_model
from tests.support.servers import free_port
from tests.support.vllm_flags import OWN_PROCESS
from tests.support.workers import BIN

ROUNDS, OVERLOAD, TOOL_SECONDS = 2, 5, sized(0.1, 0.01)
# This is the best of the router's policies for agents. `consistent_hash` and `cache_aware` are about 5% slower.
POLICY = "sticky_least_loaded"
SIMULATED = sized({"sim_step_ms": 3, "sim_sample_ms": 0.3, "sim_prefill_ms": 0.1}, {})


def agent_model(b):
    """The tests' model is so small that its prefill costs next to nothing, which no real model's does."""
    config = make_model("dense", 0).config.to_dict() | {"layer_types": None}
    larger = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 4}
    model = transformers.AutoModelForCausalLM.from_config(transformers.Qwen3Config(**config | sized(larger, {})))
    return str(save_model(model, b.folder / "model"))


def flags_for(cache_tokens):
    flags = ["--served-model-name", "m", "--max-model-len", "2176", "--gpu-memory-utilization", "0.2"]
    flags += ["--block-size", str(BLOCK), "--num-gpu-blocks-override", str(cache_tokens // BLOCK)]
    return flags if ON_GPU else [*flags, "--enforce-eager", "--dtype", "float32", "--kv-cache-memory-bytes", "256M"]


async def start_engines(b, http, count, cache_tokens):
    """As many workers as servers of vLLM's own, with one thread each. Returns both, and the servers' URLs."""
    set_up_vllm()
    os.environ.update(OWN_PROCESS)
    model, flags = agent_model(b), flags_for(cache_tokens)
    workers = [b.fleet.spawn(b.client, *flags, engine="vllm", model=model, lease=3600) for _ in range(count)]
    servers = [start_server(b, model, [*flags, "--enable-prompt-tokens-details"]) for _ in range(count)]
    workers = await asyncio.gather(*workers)
    for process, url in servers:
        await until_healthy(http, process, url)
    return workers, *zip(*servers, strict=True)


def side(agents_of, new_chat, idle, at_once=None):
    async def measure(seed):
        # A worker that was halted is taken for silent until its next heartbeat.
        await asyncio.sleep(sized(1.5, 0))
        with halted(idle):
            return await run_agents(agents_of(seed), new_chat, at_once)

    return measure


async def prefill():
    """48 agents of six turns on one engine, whose cache holds a fifth of their contexts."""
    agents = even_agents(0, sized(48, 6))
    cache = context_tokens(agents) // OVERLOAD + sized(0, BLOCK)
    async with bench() as b, http_session() as http, Client(b.server.url, "simulated") as simulated:
        workers, servers, (url,) = await start_engines(b, http, 1, cache)
        options = SIMULATED | {"sim_cache_tokens": cache}
        await b.fleet.start(queue="simulated", **options)
        bare = SimEngine(Settings(engine="sim", **options))
        try:
            sides = {
                "rollq": (through_rollq(b.client), servers),
                "vLLM's server": (over_http(http, url), workers),
                "simulated, rollq": (through_rollq(simulated), []),
                "simulated, the engine alone": (hashed_to([bare], 0), []),
            }
            # A warm-up would hide the round in which a worker has learned nothing yet.
            measures = {name: side(lambda _: agents, *way) for name, way in sides.items()}
            outcomes = await alternate(measures, ROUNDS, warm_up=False)
        finally:
            await bare.close()
        for name, rounds in outcomes.items():
            yield f"{name}, prefill / the least possible", spread([one.prefill for one in rounds])
        yield "rollq, in its first round", spread([outcomes["rollq"][0].prefill])


async def start_router(b, http, urls, *flags):
    port = free_port()
    command = [BIN / "vllm-router", "--host", "127.0.0.1", "--port", port, "--worker-urls", *urls, *flags]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port(), "--log-level", "error"]
    await until_healthy(http, b.fleet.run(command), url := f"http://127.0.0.1:{port}")
    return over_http(http, url)


async def router():
    """64 agents with uneven tool times on two engines, beside two of vLLM's servers behind vllm-router."""
    count, engines = sized((64, 2), (6, 1))

    def agents_of(seed):
        return even_agents(seed, count, TOOL_SECONDS)

    cache = context_tokens(agents_of(0)) // OVERLOAD // engines + sized(0, BLOCK)
    async with bench() as b, http_session() as http:
        workers, servers, urls = await start_engines(b, http, engines, cache)
        plain = await start_router(b, http, urls, "--policy", POLICY)
        programs = {"program_scheduling_enable_key": "auto", "global_queue": True, "token_capacity_per_dp_rank": cache}
        programs |= {"binding_strategy": "least_program_count", "metrics_interval_seconds": 0.1}
        flags = ("--enable-program-scheduling", "--program-scheduling-config-json", json.dumps(programs))
        with_programs = await start_router(b, http, urls, "--policy", POLICY, *flags)

        await run_agents(agents_of(0)[: 2 * engines], plain)
        limited = {limit: side(agents_of, plain, workers, limit) for limit in sized((10, 13, 16), (1,))}
        tried = {limit: (await measure(0)).episodes_per_second for limit, measure in limited.items()}
        yield "episodes a second by the limit on agents", ", ".join(f"{at} {rate:.2f}" for at, rate in tried.items())
        best = max(tried, key=tried.get)
        sides = {
            "rollq": side(agents_of, through_rollq(b.client), servers),
            f"the router with a limit of {best}": limited[best],
            "the router with no limit": side(agents_of, plain, workers),
            "the router's program scheduling": side(agents_of, with_programs, workers),
        }
        figures = await alternate(sides, ROUNDS, warm_up=False)
        rates = {name: [one.episodes_per_second for one in rounds] for name, rounds in figures.items()}
        for name, rounds in figures.items():
            yield f"{name}, episodes a second", spread(rates[name])
            yield f"{name}, prefill / the least possible", spread([one.prefill for one in rounds])
        for name in list(sides)[1:]:
            yield f"rollq / {name}", spread(ratios(rates["rollq"], rates[name]))
