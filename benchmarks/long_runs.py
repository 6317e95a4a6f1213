"""What slow workers, preemptions and a replica cost, and what open episodes hold."""

import asyncio
import contextlib
import mmap
import random
import signal
import sys
import time

import psutil

from benchmarks.harness import DURABLE, IMPORTS, Timer, alternate, bench, ratios, sized, spread
from rollq import Client, EpisodeStream, Job, Sampling
from rollq_worker.__main__ import main as run_a_worker
from rollq_worker.engines.sim.engine import SimEngine
from tests.support.agents import converse, through_sdk
from tests.support.gateway import gateway, root
from tests.support.servers import RedisServer
from tests.support.waiting import until
from tests.support.workers import worker_command

MB = 10**6


def agents_of(client, tasks, solve, **options):
    return EpisodeStream(client, tasks, solve, **{"group_size": 4, "max_staleness": 0, "timeout": 600} | options)


async def slow_worker():
    """32 agents of 10 turns, and 96 single rollouts, on two workers and beside a third that is slower."""
    step_ms, turns, tokens = sized((10, 10, 50), (1, 2, 5))

    async def solve(episode, task):
        await converse(episode.chat, task, turns)
        return 1

    async def agents(client):
        async for _ in agents_of(client, range(8), solve, batch_size=8, sampling=Sampling(max_tokens=tokens)):
            pass

    async def rollouts(client):
        await client.generate([[1]] * 96, Sampling(max_tokens=turns * tokens))

    def side(work, slower):
        async def first_and_second_batch(_):
            # New workers know nothing of each other's speed.
            async with bench() as b:
                await b.workers(2, sim_step_ms=step_ms)
                await b.workers(bool(slower), sim_step_ms=step_ms * slower)
                seconds = []
                for _ in range(2):
                    with Timer() as timer:
                        await work(b.client)
                    seconds.append(timer.seconds)
                return seconds

        return first_and_second_batch

    for work in sized((agents, rollouts), (agents,)):
        figures = await alternate({n: side(work, n) for n in sized((0, 20, 4), (0, 20))}, 2, warm_up=False)
        without = figures.pop(0)
        yield f"{work.__name__}, seconds on two workers", spread([first for first, _ in without])
        for slower, beside in figures.items():
            for index, which in enumerate(("first", "second")):
                times = ([one[index] for one in rounds] for rounds in (beside, without))
                yield f"{work.__name__}, {slower} times slower, {which} batch / two workers", spread(ratios(*times))


def _counting_worker(file):
    """It keeps the number of tokens that its engine has made in a file, where a SIGKILL leaves it too."""
    advance = SimEngine._advance
    with open(file, "r+b") as opened:
        total = memoryview(mmap.mmap(opened.fileno(), 8)).cast("q")

    def count_and_advance(engine, to_step):
        total[0] += len(engine._running) * (to_step - engine.steps)
        advance(engine, to_step)

    SimEngine._advance = count_and_advance
    return run_a_worker()


async def preemption():
    """Four workers with default settings and rollouts of 5 to 50 s. Every minute one is preempted and replaced."""
    minute, minutes, step_ms, lease = sized((60, 3, 25, 15), (1, 1, 0.2, 0.5))

    async def made_twice(number):
        chance, counts, kept = random.Random(0), [], 0
        async with bench() as b:

            def start():
                counts.append(file := b.folder / f"count{len(counts)}")
                file.write_bytes(bytes(8))
                options = {"engine": "sim", "sim_step_ms": step_ms, "sim_experts": "4x2x8", "lease": lease}
                flags = worker_command(b.server.url, b.client.queue, **options)[3:]
                return b.fleet.run([sys.executable, "-m", __name__, file, *flags], IMPORTS)

            async def keep_a_slot_busy():
                nonlocal kept
                while time.monotonic() < end:
                    (result,) = await b.client.generate([[1]], Sampling(max_tokens=chance.randrange(200, 2000)))
                    kept += result.rollouts[0].token_count

            workers = [start() for _ in range(4)]
            await b.client.wait_for_workers(4, timeout=120)
            # The rollouts that are under way at the end fill about the rest of the last minute.
            end = time.monotonic() + minute * (minutes - 0.4)
            work = asyncio.gather(*(keep_a_slot_busy() for _ in range(4 * 64)))
            for index in range(minutes):
                await asyncio.sleep(minute * (1 if index else 0.5) + chance.uniform(-1, 1) * minute / 24)
                workers.pop(0).signal(number)
                workers.append(start())
            await work
            made = sum(int.from_bytes(file.read_bytes(), sys.byteorder) for file in counts)
            return 100 * (made - kept) / kept, kept

    ways = {"with a notice (SIGTERM)": signal.SIGTERM, "without one (SIGKILL)": signal.SIGKILL}
    for way, (share, kept) in zip(ways, await asyncio.gather(*map(made_twice, ways.values())), strict=True):
        yield f"{way}, tokens made twice", f"{share:.2f}% of {kept:,}"


async def replica():
    """A replica on this machine, with and without waiting for it. Where INFO is hidden, rollq does not wait."""
    async with bench("--repl-diskless-sync-delay", 0) as b, contextlib.AsyncExitStack() as stack:
        stack.enter_context(RedisServer(b.folder / "replica", *DURABLE, "--replicaof", "127.0.0.1", b.server.port))
        await until(lambda: b.server.admin.info().get("slave0", {}).get("state") == "online")
        b.server.admin.execute_command("ACL", "SETUSER", "blind", "on", ">x", "~*", "+@all", "-info")
        clients = {}
        for name, url in ("waits", b.server.url), ("blind", b.server.url.replace("//", "//blind:x@")):
            b.fleet.run(worker_command(url, name, engine="sim", grace=0))
            clients[name] = await stack.enter_async_context(Client(url, name))
            await clients[name].wait_for_workers(1, timeout=120)
        short, count = Sampling(max_tokens=8), sized(200, 5)

        async def one_job_at_a_time(client):
            for _ in range(count):
                await client.generate([[1]], short)

        async def a_batch_of_jobs(client):
            await (await client.submit([Job(prompt=[1], sampling=short) for _ in range(20 * count)])).results()

        async def turns_of_agents(client):
            async def solve(episode, task):
                return len(await converse(episode.chat, task, turns=count // 5))

            async for _ in agents_of(client, range(5), solve, batch_size=5, sampling=short):
                pass

        for work, items in (one_job_at_a_time, count), (a_batch_of_jobs, 20 * count), (turns_of_agents, 4 * count):

            def side(client, work=work, items=items):
                async def milliseconds(_):
                    with Timer() as timer:
                        await work(client)
                    return 1000 * timer.seconds / items

                return milliseconds

            figures = await alternate({name: side(client) for name, client in clients.items()}, 4)
            label = work.__name__.replace("_", " ")
            yield f"{label}, ms for each without waiting", spread(figures["blind"])
            yield f"{label}, waiting / not waiting", spread(ratios(figures["waits"], figures["blind"]))


async def open_episodes():
    """Agents on a MoE through a gateway, with budgets of 16 MB and a maxmemory of 60 MB. An episode holds 0.5 MB."""

    async def solve(episode, task):
        await converse(through_sdk(episode.base_url), f"{task} {'x' * 1000}", turns=4)
        return 1

    for count in sized((104, 1040), (8,)):
        async with bench("--maxmemory", 60 * MB) as b, gateway(b.fleet) as api:
            processes = {"gateway": psutil.Process(b.fleet.processes[-1].process.pid), "trainer": psutil.Process()}
            await b.client.configure(result_budget=16 * MB, backlog_budget=16 * MB)
            await b.workers(1, sim_step_ms=1, sim_experts="48x8x128")
            before = {name: process.memory_info().rss for name, process in processes.items()}
            most, empty = {}, b.server.admin.info()["used_memory"]

            async def weigh(b=b, most=most, before=before, processes=processes, empty=empty):
                while True:
                    now = {f"the {name} grew": one.memory_info().rss - before[name] for name, one in processes.items()}
                    now["episodes held"] = (await b.client.status()).episode_bytes
                    now["Redis grew"] = b.server.admin.info()["used_memory"] - empty
                    most |= {name: max(size, most.get(name, 0)) for name, size in now.items()}
                    await asyncio.sleep(0.05)

            # The stream is allowed to open all of them at once.
            options = {"batch_size": 2, "max_staleness": count // 8, "concurrency": count, "gateway": root(api)}
            stream = agents_of(b.client, range(count // 4), solve, sampling=Sampling(max_tokens=16), **options)
            weighing, done = asyncio.create_task(weigh()), 0
            async for groups in stream:
                done += sum(episode.reward == 1 for group in groups for episode in group)
                await stream.ack(stream.state_dict())
            weighing.cancel()
            sizes = ", ".join(f"{name} {size / MB:.1f} MB" for name, size in sorted(most.items()))
            yield f"{done:,} of {count:,} episodes ended well; at most", sizes


if __name__ == "__main__":
    sys.exit(_counting_worker(sys.argv.pop(1)))
