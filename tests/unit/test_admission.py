"""The rules by which a worker admits jobs to its KV cache, without an engine and on a clock of the test's own."""

import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest

from rollq import Job, Rollout
from rollq_worker.engines.base import CacheSize
from rollq_worker.jobs import admission as module
from rollq_worker.jobs.admission import Admission, idle_timeout

CAPACITY = 32_768


class Rig:
    def __init__(self):
        self.now, self.prompts, self.ids = 1000.0, {}, map(str, itertools.count())
        self.admission = Admission(CacheSize(CAPACITY, 16), lambda id: (self.prompts[id], [0]))

    def arrive(self, name, tokens, *, is_rendered=True, **fields):
        """Prompts of one `name` begin alike. The job is started if it is admitted."""
        id = next(self.ids)
        self.prompts[id] = np.full(tokens, name, np.int32)
        self.admission.arrive(Job(id=id, **fields), self.prompts[id] if is_rendered else None, 1, "weights")
        self.admission.review()
        if id not in self.admission.blocked:
            self.admission.start(id)
        return id

    def finish(self, id):
        tokens = np.zeros(1, np.int32)
        rollout = Rollout(token_ids=tokens, logprobs=np.zeros(1, np.float32), finish_reason="length", versions=[])
        self.admission.leave(id, [rollout])

    def converse(self, name, *sizes):
        for tokens in sizes:
            self.finish(self.arrive(name, tokens, session=str(name)))

    @property
    def new_jobs(self):
        return self.admission.room(1000, 0, 0).new_jobs

    @property
    def held(self):
        return self.admission.status(0).held


@pytest.fixture
def rig(monkeypatch):
    rig = Rig()
    monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: rig.now))
    return rig


def test_jobs_without_sessions_fill_the_cache_and_the_last_may_wait_in_the_engine(rig):
    ids = [rig.arrive(name, 10_000) for name in range(6)]
    assert list(rig.admission.blocked) == ids[4:] and rig.new_jobs == 0 and rig.admission.review_in < 1


def test_sessions_that_grow_fast_get_a_lower_limit_than_those_that_grow_slowly(rig):
    rig.converse(1, 1000, 1020)
    slowly = rig.new_jobs
    rig.converse(1, 3000, 5000)
    assert 0 < rig.new_jobs < slowly / 4


def test_the_limit_rises_while_it_leaves_the_cache_empty(rig):
    rig.converse(0, 1000, 2000)
    running = []
    for name in range(1, 200):
        while rig.new_jobs:
            running.append(rig.arrive(1000 * name + len(running), 1000, session=f"{name}.{len(running)}"))
        if name == 1:
            first_limit = len(running)
        rig.finish(running.pop(0))
        rig.now += 10
    assert first_limit < 6 and len(running) > 2 * first_limit and rig.held <= CAPACITY


def test_an_idle_session_keeps_its_room_for_a_while_and_then_needs_admission(rig):
    rig.converse(1, 10_000, 10_016, 10_032)
    large = rig.arrive(2, 25_000, session="2")
    assert rig.held == 10_032 and large in rig.admission.blocked
    rig.now += 60
    rig.admission.review()
    assert not rig.admission.blocked
    rig.admission.start(large)
    assert rig.arrive(1, 10_048, session="1") in rig.admission.blocked


def test_the_youngest_session_gives_way_when_the_sessions_outgrow_the_cache(rig):
    for name in (1, 2):
        rig.converse(name, 1000, 1016)
    rig.arrive(1, 20_000, session="1")
    assert rig.arrive(2, 20_000, session="2") in rig.admission.blocked


@pytest.mark.parametrize(("priority", "is_admitted"), [(-1, True), (0, False)])
def test_a_more_urgent_job_displaces_an_idle_session(rig, priority, is_admitted):
    rig.converse(1, 20_000)
    assert (rig.arrive(2, 20_000, priority=priority) not in rig.admission.blocked) == is_admitted


def test_the_size_of_a_request_is_corrected_once_its_prompt_is_rendered(rig):
    rig.arrive(1, 1600, is_rendered=False)
    rig.now += 1
    assert rig.held == 1616


def test_room_is_kept_only_for_sessions_that_mostly_come_back_in_time():
    assert 1 < idle_timeout([1.0] * 50 + [math.inf] * 10, 100) < 2
    assert idle_timeout([math.inf] * 50, 100) == idle_timeout([200.0] * 50, 100) == 0
    assert idle_timeout([99.0] * 50, 100) == 100
