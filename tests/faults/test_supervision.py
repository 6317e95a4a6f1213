"""A bug in any task is logged and ends its job, its engine or the worker. A process dies with its parent."""

import gc
import re
import signal
import sys
import weakref

import psutil
import pytest

from rollq import Job, Sampling
from rollq_worker.jobs.drivers import PromptDriver
from rollq_worker.jobs.faults import Faults
from rollq_worker.jobs.held_job import HeldJob
from rollq_worker.jobs.outbox import Outbox, Writer
from rollq_worker.jobs.runner import Runner
from tests.support.audit import audit
from tests.support.engines import POISON, with_outcome
from tests.support.waiting import until

SHORT = Sampling(max_tokens=8, seed=1)


@pytest.fixture
def inject(monkeypatch):
    def inject(owner, name, when):
        original = getattr(owner, name)

        def buggy(*arguments, **options):
            if when(*arguments):
                raise ZeroDivisionError("an injected bug")
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, buggy)

    return inject


def once():
    first = [True]
    return lambda *_: first and first.pop()


@pytest.mark.parametrize(
    ("owner", "name", "claim_of"),
    [
        (PromptDriver, "prepare", lambda driver: driver._held.claim),
        (HeldJob, "take_on", lambda held, _: held.claim),
        (PromptDriver, "_request", lambda driver, _: driver._held.claim),
        (HeldJob, "collect", lambda held, _: held.claim),
        (PromptDriver, "_result", lambda driver, *_: driver._held.claim),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bug_in_the_life_of_a_job_ends_that_job_alone(
    client, fleet, checkpoint, caplog, inject, owner, name, claim_of
):
    inject(owner, name, lambda *arguments: claim_of(*arguments).id == "bad")
    worker = await fleet.start()
    batch = await client.submit([Job(id=id, prompt=[1], sampling=SHORT, n=2) for id in ("bad", "good")])
    bad, good = await batch.results(30)
    assert (bad.status, bad.attempts, good.status) == ("failed", 3, "done")
    assert "an injected bug" in bad.error.message and "job bad hit a fault" in caplog.text
    await client.update_weights(1, checkpoint, timeout=10)
    assert (worker.status().running, worker.status().jobs) == (0, 0)


@pytest.mark.parametrize("first_token", [1, POISON])
async def test_a_job_is_freed_without_the_cycle_collector(client, fleet, monkeypatch, first_token):
    jobs, take_on = weakref.WeakSet(), HeldJob.take_on
    monkeypatch.setattr(HeldJob, "take_on", lambda held, config: jobs.add(held) or take_on(held, config))
    await fleet.start(with_outcome(lambda rollout: {"logprobs": rollout.logprobs[1:]}), max_attempts=1)
    gc.disable()
    try:
        await client.generate([[first_token]], SHORT, timeout=30)
        await until(lambda: not jobs)
    finally:
        gc.enable()


@pytest.mark.parametrize(("owner", "name"), [(Runner, "checkpoint"), (Faults, "report"), (Outbox, "deliver")])
async def test_a_bug_beside_the_jobs_restarts_the_engine_and_loses_none(client, fleet, caplog, inject, owner, name):
    await fleet.start(sim_step_ms=1, checkpoint_interval=0.02)
    inject(PromptDriver, "_result", once())
    inject(owner, name, once())
    (result,) = await client.generate([[1]], Sampling(max_tokens=200, seed=1), timeout=30)
    assert result.status == "done"
    audit(result, seed=1)
    assert "restarting the engine: ZeroDivisionError" in caplog.text and "Traceback" in caplog.text


async def test_a_bug_in_the_outbox_ends_the_worker_and_its_job_moves_on(client, fleet, caplog, inject):
    broken = await fleet.start(lease=0.5)
    inject(Writer, "_write_results", once())
    batch = await client.submit(Job(prompt=[1], sampling=SHORT))
    assert "an injected bug" in await broken.failed
    assert "giving up" in caplog.text and "Traceback" in caplog.text
    await fleet.stop(broken)
    await fleet.start()
    assert (await batch.results(30))[0].status == "done"


PARENT = """
import signal, sys
from rollq_schemas.runtime.reaper import Reaper

Reaper(grace=0.2).spawn(["sh", "-c", "trap '' TERM; sleep 600 & echo $$ $! started; wait"])
print("watched", file=sys.stderr, flush=True)
signal.pause()
"""


async def test_a_child_that_ignores_sigterm_dies_with_its_parent_and_so_does_its_own_child(fleet):
    parent = fleet.run([sys.executable, "-c", PARENT])
    await until(lambda: "started" in parent.log and "watched" in parent.log)
    processes = [psutil.Process(int(id)) for id in re.search(r"(\d+) (\d+) started", parent.log).groups()]
    parent.signal(signal.SIGKILL)

    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    await until(lambda: all(map(is_gone, processes)))
