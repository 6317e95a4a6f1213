"""What long conversations cost Redis, and what a gateway adds to the turns of many agents."""

import asyncio
import dataclasses
import random
import resource
import statistics
import string
import time

import aiohttp
import numpy as np

from benchmarks.harness import bench, cpu_seconds, sized
from rollq import Job, Sampling, Session, collate
from rollq_worker.engines.sim.engine import SimEngine
from tests.support.agents import stream_of, user
from tests.support.servers import free_port
from tests.support.waiting import until
from tests.support.workers import BIN

# A turn has 1,000 tokens, which makes 100 turns 0.4 MB of ids.
GIVEN, SAMPLED = 800, 200
AGENTS, TURNS, STEP_MS = sized((1000, 6, 25), (10, 2, 1))
SHORT, LONG = sized((100, 1000), (2, 4))


class Roomy(SimEngine):
    def __init__(self, settings):
        super().__init__(settings)
        self.info = dataclasses.replace(self.info, context=2_000_000)


async def _session(client, turns):
    session = Session(np.arange(GIVEN))
    for _ in range(turns):
        await session.generate(client, Sampling(max_tokens=SAMPLED))
        session.extend(np.arange(GIVEN))
    return collate([session], pad_id=0), 0


async def _episode(client, turns):
    # The text is random, so that compression gains nothing from repeats.
    messages, chance = [], random.Random(0)

    async def solve(episode, _):
        async with aiohttp.ClientSession() as http:
            for _ in range(turns):
                messages.append(user("".join(chance.choices(string.printable, k=GIVEN))))
                messages.append(await _ask(http, episode.base_url, messages))
        return 1

    stream = stream_of(client, [0], solve, group_size=1, sampling=Sampling(max_tokens=SAMPLED), timeout=900)
    (groups,) = [groups async for groups in stream]
    return collate(groups, pad_id=0), sum(len(message["content"]) for message in messages)


async def _ask(http, url, messages, **fields):
    async with http.post(f"{url}/chat/completions", json={"messages": messages, **fields}) as answer:
        assert answer.status == 200, await answer.text()
        return (await answer.json())["choices"][0]["message"]


async def _traffic(conversation, turns, workers=1, at_once=1, **options):
    """The bytes into and out of Redis, and the conversations' own: their text, ids, logprobs and experts."""
    async with bench() as b:
        for _ in range(workers):
            await b.fleet.start(Roomy, **{"sim_step_ms": 0} | options)
        # Scripts are sent once, which is no part of a conversation's cost.
        await conversation(b.client, 2)
        before = b.server.admin.info("stats")
        conversations = await asyncio.gather(*(conversation(b.client, turns) for _ in range(at_once)))
        after = b.server.admin.info("stats")
    own = 0
    for batch, text in conversations:
        assert len(batch.input_ids) == 1 and batch.token_count[0] == turns * SAMPLED
        own += text + 4 * (batch.input_ids.size + turns * SAMPLED) + getattr(batch.experts, "nbytes", 0)
    return sum(after[name] - before[name] for name in ("total_net_input_bytes", "total_net_output_bytes")), own


async def turns():
    """Bytes through Redis for long conversations."""
    variants = {
        "with 48 x 8 experts": {"sim_experts": "48x8x128"},
        "16 at once on 4 workers of 2 slots": {"workers": 4, "at_once": 16, "slots": 2, "sim_step_ms": 0.2},
    }
    for name, conversation in (("an episode over HTTP", _episode), ("a Session", _session)):
        (short, own), (long, _) = await _traffic(conversation, SHORT), await _traffic(conversation, LONG)
        yield f"{name}, {SHORT} turns", f"{short / own:.2f} of its own {own:,} bytes"
        yield f"{name}, {LONG:,} turns", f"{long / short:.2f} of {SHORT} turns"
        for label, options in variants.items():
            moved, own = await _traffic(conversation, SHORT, **options)
            yield f"{name}, {SHORT} turns, {label}", f"{moved / own:.2f} of {own:,} bytes"


async def _crowd(agent):
    """The waits of all turns beyond their time in the engine, in milliseconds."""

    async def run(number):
        # Real agents do not keep in step.
        await asyncio.sleep(random.Random(number).uniform(0, SAMPLED * STEP_MS / 1000))
        return await agent(number)

    waits = [1000 * wait for waits in await asyncio.gather(*map(run, range(AGENTS))) for wait in waits]
    return statistics.median(waits), statistics.quantiles(waits, n=100)[98]


async def agents():
    """One gateway process and 1,000 agents at once, each of which asks again as soon as it has an answer."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    async with bench() as b, aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        await b.workers(1, slots=AGENTS, sim_step_ms=STEP_MS)
        port = free_port()
        gateway = b.fleet.run([BIN / "rollq", "gateway", "--redis", b.server.url, "--queue", "bench", "--port", port])
        await until(lambda: "serving" in gateway.log, 60)
        asking, most, all_have_ended = set(), [0], asyncio.Barrier(AGENTS)

        async def through_the_gateway(number):
            messages, seconds, url = [], [], f"http://127.0.0.1:{port}/episodes/agent{number}/v1"
            for _ in range(TURNS):
                messages.append(user("x" * GIVEN))
                asking.add(number)
                most[0], began = max(most[0], len(asking)), time.perf_counter()
                messages.append(await _ask(http, url, messages, max_tokens=SAMPLED))
                seconds.append(time.perf_counter() - began)
                asking.discard(number)
            await all_have_ended.wait()
            (branch,) = (await b.client.episode(f"agent{number}")).branches
            return [took - turn.rollouts[0].timing.total for took, turn in zip(seconds, branch.turns, strict=True)]

        async def as_plain_jobs(number):
            waits = []
            for _ in range(TURNS):
                began, job = time.perf_counter(), Job(prompt=np.arange(GIVEN), sampling=Sampling(max_tokens=SAMPLED))
                (result,) = await (await b.client.submit(job)).results()
                waits.append(time.perf_counter() - began - result.rollouts[0].timing.total)
            return waits

        plain, before = await _crowd(as_plain_jobs), cpu_seconds(gateway.process.pid)
        ours = await _crowd(through_the_gateway)
        yield "calls under way at once", f"{most[0]:,}"
        yield "a turn's time outside the engine, through the gateway", "median {:.1f} ms, p99 {:.0f} ms".format(*ours)
        yield "the same for plain jobs from a Client", "median {:.1f} ms, p99 {:.0f} ms".format(*plain)
        yield (
            "the gateway's CPU",
            f"{1000 * (cpu_seconds(gateway.process.pid) - before) / AGENTS / TURNS:.2f} ms a turn",
        )
