"""Redis's cost per job, against the size of the backlog and of the fleet. The engine is simulated."""

import asyncio

from benchmarks.harness import alternate, bench, ratios, spread
from benchmarks.queue_speed import SAMPLING, from_rates, prompts
from rollq import Job

MEASURED = 4000
_SLOW_LOG = ("--slowlog-log-slower-than", 1000, "--slowlog-max-len", 10_000)


def _side(b, workers, longest):
    async def microseconds_per_job(_):
        admin = b.server.admin
        await b.client.pause()
        while len(b.fleet.services) < workers:
            await b.fleet.start(slots=256 // min(workers, 8))
        admin.config_resetstat()
        admin.slowlog_reset()
        # These outrank the backlog that may run, so it is still there afterwards.
        batch = await b.client.submit(
            [Job(prompt=prompt, sampling=SAMPLING, priority=-1) for prompt in prompts(MEASURED)]
        )
        await b.client.resume(wait=False)
        await batch.results()
        await b.client.pause()
        spent = sum(entry["usec"] for name, entry in admin.info("commandstats").items() if "eval" in name)
        longest.extend(
            entry["duration"] / 1000 for entry in admin.slowlog_get(10_000) if entry["command"][:4] == b"EVAL"
        )
        return spent / await b.client.purge()

    return microseconds_per_job


async def _compare(sides, longest):
    costs = await alternate(sides, 3)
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

        async def fill(b, count):
            for start in range(0, count, 5000):
                blocked = {"min_version": 1 + start // 10_000, "priority": -2} if start % 10_000 else {}
                await b.client.submit([Job(prompt=[1], sampling=SAMPLING, **blocked) for _ in range(5000)])

        await asyncio.gather(fill(small, 10_000), fill(large, 1_000_000))
        longest = []
        for row in await _compare({"10,000": _side(small, 1, longest), "1,000,000": _side(large, 1, longest)}, longest):
            yield row


async def fleet():
    """The workers share this process, because 64 processes would measure the scheduler of a small machine."""
    async with bench(*_SLOW_LOG) as one, bench(*_SLOW_LOG) as many:
        longest = []
        for row in await _compare(
            {"1 worker": _side(one, 1, longest), "64 workers": _side(many, 64, longest)}, longest
        ):
            yield row
