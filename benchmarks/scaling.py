"""Redis's cost per job, against the size of the backlog and of the fleet. The engine is simulated."""

import asyncio

from benchmarks.harness import alternate, bench, ratios, sized, spread
from benchmarks.queue_speed import SAMPLING, from_rates, prompts
from rollq import Job
from rollq_worker.engines.sim.engine import SimEngine, SimGeneration

MEASURED = sized(4000, 100)
_SLOW_LOG = ("--slowlog-log-slower-than", sized(1000, 0), "--slowlog-max-len", 10_000)


class _KeepsTheBacklog(SimEngine):
    """It never runs a job of the backlog, whose prompt is one token.

    Such jobs would use the backlog up while the client reads, and count as jobs that nobody had to submit or read.
    """

    async def start(self, request):
        return SimGeneration(self, request) if len(request.prompt) == 1 else await super().start(request)


def _side(b, workers, longest):
    async def microseconds_per_job(_):
        admin = b.server.admin
        await b.client.pause()
        for _ in range(workers):
            await b.fleet.start(_KeepsTheBacklog, slots=256 // min(workers, 8))
        admin.config_resetstat()
        admin.slowlog_reset()
        batch = await b.client.submit(
            [Job(prompt=prompt, sampling=SAMPLING, priority=-1) for prompt in prompts(MEASURED)]
        )
        await b.client.resume(wait=False)
        await batch.results()
        spent = sum(entry["usec"] for name, entry in admin.info("commandstats").items() if "eval" in name)
        longest.extend(
            entry["duration"] / 1000 for entry in admin.slowlog_get(10_000) if entry["command"][:4] == b"EVAL"
        )
        # A worker that stops hands back the jobs that it holds, so every round has the same backlog.
        await asyncio.gather(*map(b.fleet.stop, list(b.fleet.services)))
        assert await b.client.purge() == MEASURED
        return spent / MEASURED

    return microseconds_per_job


async def _compare(sides, longest):
    costs = await alternate(sides, 5)
    few, many = costs.values()
    longest.sort()
    return [
        from_rates(costs, "microseconds in scripts per job"),
        ("larger / smaller", spread(ratios(many, few))),
        ("script calls over 1 ms: p99 and longest, ms", f"{longest[len(longest) * 99 // 100]:.1f}; {longest[-1]:.1f}"),
    ]


async def backlog():
    """Half of the waiting jobs are blocked by `min_version`, in lanes that outrank all others."""
    async with bench(*_SLOW_LOG) as small, bench(*_SLOW_LOG) as large:
        step = sized(5000, 300)

        async def fill(b, count):
            for number in range(count // step):
                blocked = {"min_version": 1 + number // 2, "priority": -2} if number % 2 else {}
                await b.client.submit([Job(prompt=[1], sampling=SAMPLING, **blocked) for _ in range(step)])

        longest, sizes = [], {2 * step: small, sized(200, 4) * step: large}
        await asyncio.gather(*(fill(b, count) for count, b in sizes.items()))
        for row in await _compare({f"{count:,}": _side(b, 1, longest) for count, b in sizes.items()}, longest):
            yield row


async def fleet():
    """The workers share this process, because 64 processes would measure the scheduler of a small machine."""
    async with bench(*_SLOW_LOG) as one, bench(*_SLOW_LOG) as many:
        longest, count = [], sized(64, 2)
        sides = {"1 worker": _side(one, 1, longest), f"{count} workers": _side(many, count, longest)}
        for row in await _compare(sides, longest):
            yield row
