"""Seeded mixes of every control, with each token recomputed from the version that it reports."""

import asyncio
import math
import random
from functools import partial

import pytest

from rollq import Job, Sampling
from tests.support.audit import audit, own_folder
from tests.support.waiting import until, until_status

WORKER = {"sim_step_ms": 0.5, "sim_load_ms": 2, "sim_experts": "2x2x8", "slots": 8, "checkpoint_interval": 0.02}


class History:
    def __init__(self, seed, client, fleet, checkpoint, admin):
        self.random = random.Random(seed)
        self.client, self.fleet, self.checkpoint = client, fleet, checkpoint
        self.jobs, self.cancelled = {}, set()
        self.version = self.adapter_version = 0
        self.asleep = False
        self.folder_of = partial(own_folder, checkpoint.parent)
        self.admin, self.prefix = admin, f"rollq:{{{client.queue}}}:"
        self.updates = [(0, 0, 0)]
        """Each version, with the number of jobs that had ended just before and just after it was published."""
        self.ids = [None]
        """The weights id of each update."""

    def endings(self):
        return [fields["id"] for _, fields in self.admin.xrange(self.prefix + "ended")]

    async def publish(self, version, **options):
        epoch, before = self.admin.hget(self.prefix + "control", "epoch"), len(self.endings())
        updating = asyncio.create_task(self.client.update_weights(version, self.folder_of(version), **options))
        await until(lambda: updating.done() or self.admin.hget(self.prefix + "control", "epoch") != epoch)
        self.updates.append((version, before, len(self.endings())))
        self.ids.append((await self.client.status()).weights_id)
        await updating

    def is_undone(self, span, by):
        """Each version has one folder, so only the starting model is undone by an update of its own number."""
        made = self.ids.index(span.weights_id) if span.weights_id in self.ids else 0
        return any(version < span.version + (made == 0) for version, *_ in self.updates[made + 1 : by + 1])

    def check_staleness(self, job, result, place):
        """`place` is how many jobs ended before this one, which tells the versions that can have been in force."""
        spans = [span for rollout in result.rollouts for span in rollout.versions]

        def is_stale(at):
            return any(self.updates[at][0] - s.version > job.max_staleness or self.is_undone(s, at) for s in spans)

        replaced_by = [*(after for _, _, after in self.updates[1:]), math.inf]
        published = [at for at, (_, start, _) in enumerate(self.updates) if start <= place]
        if result.status == "done":
            assert any(not is_stale(at) for at in published if place < replaced_by[at]), (job, result)
        elif result.status == "expired":
            # A worker may end a job for a version that has been rolled back since.
            assert result.error.code == "stale" and any(map(is_stale, published))

    def options(self):
        return {"timeout": 30, "wait": self.random.random() < 0.5}

    async def submit(self):
        pick = self.random.choice
        bounds = [
            {},
            {},
            {"min_version": self.version + 1},
            {"max_version": self.version + 1},
            {"max_staleness": pick([0, 1])},
        ]
        jobs = [
            Job(
                prompt=[self.random.randrange(1000) for _ in range(3)],
                sampling=Sampling(max_tokens=pick([1, 30, 300]), seed=len(self.jobs), presence_penalty=pick([0, 0, 1])),
                n=pick([1, 1, 3]),
                adapter=pick([None, None, "a"]),
                priority=pick([0, 1]),
                **pick(bounds),
            )
            for _ in range(6)
        ]
        self.jobs.update((job.id, job) for job in jobs)
        await self.client.submit(jobs)

    async def cancel(self):
        self.cancelled.update(await self.client.cancel(self.random.sample(list(self.jobs), 2)))

    async def pause(self):
        await self.client.pause(self.random.choice(["wait", "freeze", "handback"]), **self.options())

    async def resume(self):
        await self.client.resume(**self.options())

    async def update(self):
        step = self.random.choice([1, 1, 1, -2])
        self.version = max(0, self.version + step)
        mode = self.random.choice(["drain", "interrupt", "interrupt"])
        keep_cache = mode == "interrupt" and self.version % 2 == 0
        await self.publish(
            self.version, mode=mode, keep_cache=keep_cache, rollback=step < 0, wake=True, **self.options()
        )
        self.asleep = False

    async def replace_adapter(self):
        self.adapter_version += 1
        await self.client.load_adapter("a", self.adapter_version, self.checkpoint, wait=False)

    async def sleep_or_wake(self):
        if self.asleep:
            await self.client.wake(**self.options())
        else:
            await self.client.sleep(
                self.random.choice([1, 2]), mode=self.random.choice(["wait", "handback"]), **self.options()
            )
        self.asleep = not self.asleep

    async def join_or_leave(self):
        if len(self.fleet.services) > self.random.choice([1, 2]):
            await self.fleet.stop(self.random.choice(self.fleet.services))
        else:
            await self.fleet.start(**WORKER)


@pytest.mark.parametrize("seed", range(8))
async def test_every_token_is_right_and_every_job_ends(seed, client, fleet, checkpoint, server):
    history = History(seed, client, fleet, checkpoint, server.admin)
    await history.join_or_leave()
    await history.replace_adapter()
    await history.submit()
    steps = ["submit", "update", "resume", "pause", "cancel", "sleep_or_wake", "join_or_leave", "replace_adapter"]
    for step in history.random.choices(steps, [6, 5, 4, 2, 1, 1, 2, 1], k=70):
        await getattr(history, step)()
        await asyncio.sleep(history.random.random() * 0.01)
    await client.resume()
    await history.publish(1000, mode="interrupt", wake=True, timeout=30)

    results = await client.attach(history.jobs).results(60)
    endings = history.endings()
    for result in results:
        job = history.jobs[result.id]
        may_expire = job.max_version is not None or job.max_staleness is not None
        allowed = {"cancelled"} if job.id in history.cancelled else {"done", "expired"} if may_expire else {"done"}
        assert result.status in allowed and result.attempts <= 1, (job, result)
        audit(result, job.sampling.seed, experts=8, folder_of=history.folder_of)
        if job.max_staleness is not None and result.rollouts:
            history.check_staleness(job, result, endings.index(job.id))
        for rollout in result.rollouts:
            assert result.status != "done" or len(rollout.token_ids) == job.sampling.max_tokens
            for span in rollout.versions:
                assert (job.min_version or 0) <= span.version <= (1000 if job.max_version is None else job.max_version)
    assert any(len(rollout.versions) > 1 for result in results for rollout in result.rollouts)
    await until_status(client, lambda status: status.queued == status.running == 0)
