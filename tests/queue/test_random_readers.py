"""Random mixes of readers, interruptions and restores under a tiny budget, against a model of what each is owed.

Every step has a deadline, so a queue that stops fails the test. All that may be dropped is dropped between steps.
"""

import asyncio
import contextlib
import random

import pytest

from rollq import Client, Job, RolloutStream, Sampling, WaitTimeout
from tests.support.audit import audit
from tests.support.waiting import until_status

BUDGET, DEADLINE = 20_000, 30
SAMPLING = Sampling(max_tokens=600, seed=1)
STREAM_JOBS, STEPS = 60, 40


class Model:
    def __init__(self, seed, url, queue, operator):
        self.random, self.operator = random.Random(seed), operator
        self._address, self._clients, self._count = (url, queue), [], 0
        self.unread = []
        """Batches that were submitted and are still owed, by their ids."""
        self.owed_to_group, self.unacknowledged, self.has_group = set(), [], False
        self.saved, self.trained = (None, []), []
        self.options = {"batch_size": self.random.choice([2, 6]), "max_staleness": self.random.choice([0, 2])}
        self.options["oversample"] = self.random.choice([0, 3])
        self.stream = self.consumer = None

    def process(self):
        """A client of its own, as a process that has just started would have."""
        self._clients.append(Client(*self._address))
        return self._clients[-1]

    async def close(self):
        for client in self._clients:
            await client.close()

    def jobs(self):
        first, self._count = self._count, self._count + self.random.randrange(1, 12)
        return [Job(id=f"job{index}", prompt=[index], sampling=SAMPLING) for index in range(first, self._count)]

    def check(self, results):
        for result in results:
            assert result.status == "done", result.error
            audit(result, seed=1)
        if self.has_group:
            self.owed_to_group.update(result.id for result in results)

    async def beside_the_group(self, wait):
        """A group that falls behind by a budget holds the queue back by design, so it catches up when it shows."""
        task = asyncio.ensure_future(wait)
        async with asyncio.timeout(DEADLINE):
            while not (await asyncio.wait([task], timeout=0.05))[0]:
                if "drop_group" in ((await self.operator.status()).obstacle or ""):
                    await self.consume(1000, patience=0.02)
                    await self.acknowledge()
        return task.result()

    async def submit(self):
        ids = (await self.process().submit(self.jobs())).ids
        self.unread.append(ids)
        if self.has_group:
            self.owed_to_group.update(ids)

    async def read_a_batch(self):
        # A group's acknowledgement counts as reading, so with a group the batches are its own.
        if self.unread and not self.has_group:
            ids = self.unread.pop(self.random.randrange(len(self.unread)))
            self.check(await self.process().attach(ids).results(DEADLINE))

    async def generate(self):
        prompts = [job.prompt for job in self.jobs()]
        results = await self.beside_the_group(self.process().generate(prompts, SAMPLING))
        assert [result.prompt_ids.tolist() for result in results] == prompts
        self.check(results)

    async def interrupt_generate(self):
        task = asyncio.create_task(self.process().generate([[1]] * 30, SAMPLING))
        await asyncio.sleep(self.random.uniform(0, 0.03))
        task.cancel()
        await asyncio.wait([task])

    async def step(self):
        if self.stream is None:
            await self.restore()
        with contextlib.suppress(StopAsyncIteration):
            batch = await self.beside_the_group(self.stream.__anext__())
            for result in batch:
                audit(result, seed=1)
            self.trained += [result.meta for result in batch]
            return True
        return False

    async def save(self):
        if self.stream is not None:
            self.saved = self.stream.state_dict(), list(self.trained)
            if self.random.random() < 0.5:
                await self.stream.ack(self.saved[0])

    async def restore(self):
        """The trainer dies without a word, and starts again from its last saved state."""
        source = (Job(prompt=[index], sampling=SAMPLING, meta=index) for index in range(STREAM_JOBS))
        state, self.trained = self.saved[0], list(self.saved[1])
        on_drop = lambda job, reason: self.trained.append(job.meta if reason == "surplus" else reason)  # noqa: E731
        self.stream = RolloutStream(self.process(), source, **self.options, on_drop=on_drop)
        if state is not None:
            self.stream.load_state_dict(state)

    async def consume(self, most=None, patience=None):
        if not self.has_group:
            self.has_group, self.delivered, self.acknowledged = True, set(), set()
            self.owed_to_group.update(id for ids in self.unread for id in ids)
            self.unread.clear()
        self.consumer = self.consumer or self.process()
        results, self.unacknowledged = self.consumer.consume("trainer", timeout=patience or DEADLINE), []
        with contextlib.suppress(WaitTimeout) if patience else contextlib.nullcontext():
            for _ in range(most or self.random.randrange(1, 20)):
                if not patience and self.owed_to_group <= self.acknowledged | set(self.unacknowledged):
                    break
                self.unacknowledged.append((await anext(results)).id)
        await results.aclose()

    async def acknowledge(self):
        if self.has_group:
            await self.consumer.ack("trainer", self.unacknowledged)
            self.acknowledged.update(self.unacknowledged)

    async def finish(self):
        while await self.step():
            pass
        assert sorted(self.trained) == list(range(STREAM_JOBS))
        while self.unread and not self.has_group:
            await self.read_a_batch()
        if self.has_group:
            await self.consume(10_000)
            await self.acknowledge()
            assert self.owed_to_group <= self.acknowledged


@pytest.mark.parametrize("seed", range(8))
async def test_the_queue_always_moves_on_and_nothing_covered_is_lost(client, fleet, server, queue, seed):
    await client.configure(result_budget=BUDGET, max_retained=5)
    for _ in range(2):
        await fleet.start(slots=2)
    model = Model(seed, server.url, queue, client)
    moves = [model.submit, model.read_a_batch, model.generate, model.interrupt_generate]
    moves += [model.step, model.step, model.save, model.restore]
    steps_over_budget = 0
    try:
        await model.submit()
        for step in range(STEPS):
            group = [model.consume, model.acknowledge] if seed % 2 and step > STEPS // 4 else []
            await model.random.choice(moves + group)()
            steps_over_budget += (await until_status(client, lambda status: not status.running)).unread_bytes > BUDGET
            while await client._queue.jobs.sweep(starved=True):
                pass
        await model.finish()
    finally:
        await model.close()
    assert steps_over_budget > STEPS // 4
