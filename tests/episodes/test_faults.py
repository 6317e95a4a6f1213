"""Each fault at each point of an episode whose agent returns 0 on any error."""

import asyncio
import contextlib
import random
import resource
import signal
import sys
import threading

import pytest

from rollq import Client, Sampling
from rollq.gateway import episodes
from tests.support.agents import DIALECTS, converse, in_dialect, only_episode, stream_of, user
from tests.support.servers import RedisServer, free_port
from tests.support.waiting import until
from tests.support.workers import BIN, Fleet

pytestmark = pytest.mark.slow

STEPS = ("first", "second", "log", "sample", "equal sample", "reward_turn", "third", "judge")
POINTS = [(step, when) for step in STEPS for when in ("before", "during")] + [("the end", "before")]


@pytest.fixture
def server(tmp_path):
    with RedisServer(tmp_path / "redis") as server:
        yield server


class Agents:
    """In its first run each agent stops at its own point, until the fault strikes. It then has little patience."""

    def __init__(self, seed):
        self._seed, self.struck = seed, asyncio.Event()
        self.ready, self.first_rewards, self.heard = set(), {}, {}

    async def solve(self, episode, task):
        try:
            await self._work(episode, POINTS[task] if task not in self.first_rewards else None, task)
            reward = 1
        except Exception:
            reward = 0
        self.ready.add(task)
        self.first_rewards.setdefault(task, reward)
        return reward

    async def _work(self, episode, point, task):
        chance, heard, history = random.Random(f"{self._seed} {task}"), [], [user(f"task {task}")]
        self.heard[task], dialect = heard, chance.choice(DIALECTS)
        # Without keep-alive, each call needs a descriptor of its own.
        options = {"max_retries": chance.choice([0, 0, 1]), "default_headers": {"connection": "close"}, "length": 12}

        async def ask(messages, model="policy"):
            stream = model == "policy" and chance.random() < 0.5
            reply = await in_dialect(dialect, episode.base_url, model=model, stream=stream, **options)(messages)
            heard.append(reply["content"])
            return reply

        async def take(step):
            if step in ("log", "reward_turn"):
                await (episode.log(tests=1) if step == "log" else episode.reward_turn(0.5))
            elif "sample" in step or step == "judge":
                await ask([user("on the side")], "judge" if step == "judge" else "policy")
            elif step != "the end":
                history.extend([await ask(history), user("go on")])

        for step in (*STEPS, "the end"):
            if point == (step, "before"):
                self.ready.add(task)
                await self.struck.wait()
            work = asyncio.ensure_future(take(step)) if point != (step, "during") else None
            if work is None:
                # All that are to be struck in a call begin it together.
                self.ready.add(task)
                await until(lambda: len(self.ready) == len(POINTS), 60)
                work = asyncio.ensure_future(take(step))
                await self.struck.wait()
            await asyncio.wait_for(work, 2 if point and self.struck.is_set() else 60)


@contextlib.asynccontextmanager
async def redis_is_killed(rig):
    rig.server.kill()
    yield
    rig.server.start()


@contextlib.asynccontextmanager
async def the_gateway_is_killed(rig):
    rig.gateway.signal(signal.SIGKILL)
    yield
    await rig.start_gateway()


@contextlib.asynccontextmanager
async def the_gateway_is_frozen(rig):
    rig.gateway.signal(signal.SIGSTOP)
    yield
    rig.gateway.signal(signal.SIGCONT)


@contextlib.asynccontextmanager
async def the_streams_own_gateway_stalls(rig):
    go_on = threading.Event()
    rig.stream._source.gateway._server._loop.call_soon_threadsafe(go_on.wait)
    try:
        yield
    finally:
        go_on.set()


@contextlib.asynccontextmanager
async def answers_are_recorded_and_never_sent(rig):
    async def lose(answer, answering, *_):
        await asyncio.wait([answering])
        return False

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(episodes._Answer, "_wait_for", lose)
        yield


@contextlib.asynccontextmanager
async def the_workers_are_killed(rig):
    for worker in rig.workers:
        worker.signal(signal.SIGKILL)
    yield
    await rig.start_workers()


@contextlib.asynccontextmanager
async def descriptors_run_out(rig):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


class Rig:
    def __init__(self, server, fleets, clients):
        self.server, self._pairs, self.port = server, list(zip(fleets, clients, strict=True)), free_port()

    async def start_workers(self):
        starts = (fleet.spawn(client, lease=2, sim_step_ms=40) for fleet, client in self._pairs)
        self.workers = await asyncio.gather(*starts)

    async def start_gateway(self):
        fleet = self._pairs[0][0]
        self.gateway = fleet.run(
            [BIN / "rollq", "gateway", "--redis", fleet.url, "--queue", fleet.queue, "--port", self.port]
        )
        await until(lambda: "serving" in self.gateway.log, 60)


CASES = [
    (redis_is_killed, False),
    pytest.param(redis_is_killed, True, marks=pytest.mark.extra_models),
    (the_gateway_is_killed, True),
    pytest.param(the_gateway_is_frozen, True, marks=pytest.mark.extra_models),
    pytest.param(the_streams_own_gateway_stalls, False, marks=pytest.mark.extra_models),
    (answers_are_recorded_and_never_sent, False),
    pytest.param(the_workers_are_killed, False, marks=pytest.mark.extra_models),
    pytest.param(descriptors_run_out, False, marks=pytest.mark.extra_models),
]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.extra_models) for seed in (1, 2))])
@pytest.mark.parametrize(("fault", "is_remote"), CASES, ids=lambda value: getattr(value, "__name__", None))
async def test_no_fault_becomes_a_reward_and_no_answer_is_given_twice(
    client, fleet, server, tmp_path, fault, is_remote, seed
):
    (tmp_path / "judges").mkdir()
    async with Client(server.url, "judge") as judge, Fleet(server.url, "judge", tmp_path / "judges") as judges:
        rig, agents = Rig(server, [fleet, judges], [client, judge]), Agents(seed)
        await asyncio.gather(rig.start_workers(), *[rig.start_gateway() for _ in range(is_remote)])
        options = {"group_size": 1, "batch_size": len(POINTS), "sampling": Sampling(), "timeout": 120}
        address = f"http://127.0.0.1:{rig.port}" if is_remote else None
        stream = stream_of(
            client, range(len(POINTS)), agents.solve, models={"judge": judge}, gateway=address, **options
        )
        rig.stream, reading = stream, asyncio.create_task(anext(stream))

        async def calls_are_under_way():
            statuses = await client.status(), await judge.status()
            return len(agents.ready) == len(POINTS) and all(status.running for status in statuses)

        await until(calls_are_under_way, 60)
        async with fault(rig):
            agents.struck.set()
            await until(lambda: len(agents.first_rewards) == len(POINTS), 60)
        groups = await reading
        await stream.close()

    assert list(agents.first_rewards.values()).count(0) > len(POINTS) / 2
    for (episode,) in groups:
        heard = agents.heard[episode.task]
        assert (episode.reward, episode.info) == (1, {"tests": 1}), (POINTS[episode.task], episode)
        assert len(set(heard)) == 6 and [turn.rollouts[0].text for turn in episode.turns] == heard
        assert [len(branch.turns) for branch in episode.branches] == [3, 1, 1]


@pytest.mark.parametrize("lost", ["policy", "judge"])
async def test_no_later_answer_hides_a_call_that_could_not_connect(client, fleet, server, lost):
    rig, runs = Rig(server, [fleet], [client]), []
    await asyncio.gather(rig.start_workers(), rig.start_gateway())

    async def solve(episode, task):
        runs.append(episode)
        async with the_gateway_is_killed(rig) if len(runs) == 1 else contextlib.nullcontext():
            asking = in_dialect("chat", episode.base_url, model=lost, length=3, max_retries=0)([user("hi")])
            (answer,) = await asyncio.gather(asking, return_exceptions=True)
        await (
            converse(episode.chat, task, turns=9) if lost == "judge" else episode.chat([user("title")], model="haiku")
        )
        return isinstance(answer, dict)

    options = {"gateway": f"http://127.0.0.1:{rig.port}", "models": {"judge": client} if lost == "judge" else None}
    assert ((await only_episode(client, solve, **options)).reward, len(runs)) == (1, 2)


async def test_a_low_limit_on_descriptors_runs_fewer_agents_and_fails_none(client, fleet):
    await fleet.start()
    program = """
import asyncio, resource, sys
from rollq import Client
from tests.support.agents import converse, stream_of, through_sdk
async def solve(episode, task):
    return len(await converse(through_sdk(episode.base_url, max_retries=0), task))
async def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    async with Client(*sys.argv[1:]) as client:
        (group,) = await anext(stream_of(client, [0], solve, group_size=32))
    assert [episode.reward for episode in group] == [6] * 32
asyncio.run(main())
"""
    process = fleet.run([sys.executable, "-c", program, fleet.url, fleet.queue])
    assert await process.exit_status() == 0, process.log
    (line,) = process.log.splitlines()
    assert "with 64 file descriptors, at most" in line


async def test_a_stall_that_is_too_short_for_the_probe_still_leaves_a_note(client, fleet, server):
    rig, runs = Rig(server, [fleet], [client]), []
    await asyncio.gather(rig.start_workers(), rig.start_gateway())

    async def solve(episode, task):
        runs.append(episode)
        async with the_gateway_is_frozen(rig) if len(runs) == 1 else contextlib.nullcontext():
            chat = in_dialect("chat", episode.base_url, length=3, max_retries=0, timeout=0.3 if len(runs) == 1 else 60)
            (answer,) = await asyncio.gather(chat([user("hi")]), return_exceptions=True)
        return isinstance(answer, dict)

    assert (await only_episode(client, solve, gateway=f"http://127.0.0.1:{rig.port}")).reward == 1
