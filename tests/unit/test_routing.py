"""The rules by which a worker picks waiting jobs, without Redis."""

from collections import Counter

import pytest

from rollq_schemas.queue.routing import (
    CacheRoom,
    Claimant,
    ClaimFilter,
    Lane,
    Pick,
    QueuedJob,
    Survey,
    fair_share,
    route,
)

ALLOWED = ClaimFilter(epoch=1, version=0, without=[])
ROOMY, FULL = CacheRoom(100, 1.0), CacheRoom(0, 1.0, {})


def lane(tag="", affinity="", adapter="", *, size=100, jobs=None, priority=0, **fields):
    return Lane(f"0\t{adapter}\t{tag}\t{affinity}", len(jobs or ()) or size, jobs or [QueuedJob(priority, 1)], **fields)


def plan_for(*lanes, free=8, spare=0, load=0, cache=None, allowed=ALLOWED, **survey):
    return route(Survey(list(lanes), **survey), Claimant("me", allowed, free, spare, load, cache))


def taken(plan):
    """Jobs by the last part of their lane's name that is not empty."""
    counts = Counter()
    for pick in plan.picks:
        counts[pick.lane.split()[-1]] += pick.jobs
    return dict(counts)


def test_a_single_lane_fills_the_slots_and_the_prefetch_in_one_pick():
    plan = plan_for(one := lane(), spare=2)
    assert (plan.picks, plan.has_more, plan.leaves_work) == ([Pick(one.name, 10)], True, True)


def test_a_worker_that_empties_the_queue_may_be_listed_as_idle():
    plan = plan_for(lane(size=3))
    assert (taken(plan), plan.may_idle, plan.leaves_work, plan.has_more) == ({"0": 3}, True, False, False)


def test_priority_goes_first_and_a_pick_stops_where_another_lane_is_more_urgent():
    plan = plan_for(lane("late", priority=5), lane("urgent", size=2, priority=-1))
    assert taken(plan) == {"urgent": 2, "late": 6} and plan.picks[0].max_priority == 5


def test_tags_are_brought_level_by_their_samples():
    groups = lane("groups", jobs=[QueuedJob(0, at, samples=4) for at in range(10)])
    assert taken(plan_for(groups, lane("single", running=4), free=20)) == {"groups": 3, "single": 8}


def test_lanes_of_one_tag_are_taken_in_the_order_of_arrival():
    a, b = (lane(adapter=name, jobs=[QueuedJob(0, at) for at in ats]) for name, ats in (("a", (1, 4)), ("b", (2, 3))))
    assert [pick.lane for pick in plan_for(a, b).picks] == [a.name, b.name, b.name, a.name]


def test_own_sessions_go_before_own_prefixes_and_those_before_other_jobs():
    plan = plan_for(lane(size=1), lane(affinity="~me", size=1), lane(affinity="me", size=1))
    assert list(taken(plan)) == ["me", "~me", "0"]


def test_beside_idle_workers_it_takes_its_share_and_wakes_the_next():
    plan = plan_for(lane(size=9), spare=4, idle_loads=[0, 0])
    assert (taken(plan), plan.room, plan.may_idle, plan.leaves_work) == ({"0": 3}, 8, True, True)
    assert [fair_share(load, [0, 50], 10) for load in (0, 4, 40)] == [5, 3, 1]


def test_a_job_is_left_to_its_own_worker_until_the_affinity_timeout():
    jobs = [QueuedJob(0, 1, waited_ms=1500), QueuedJob(0, 2, waited_ms=400)]
    plan = plan_for(busy := lane(affinity="other", jobs=jobs, owner="busy"), cache=ROOMY)
    assert (plan.picks, plan.retry_in) == ([Pick(busy.name, 1, 0, 1)], pytest.approx(0.6))
    assert not plan_for(lane(affinity="other", jobs=jobs, owner="idle"), cache=ROOMY).picks
    assert taken(plan_for(lane(affinity="gone", jobs=jobs), cache=ROOMY)) == {"gone": 2}


@pytest.mark.parametrize(("holders_load", "forwarded"), [(0, 3), (14, 2), (16, 0)])
def test_jobs_go_to_the_holder_of_their_prefix_until_it_is_far_busier(holders_load, forwarded):
    jobs = [QueuedJob(0, at, prefixes=f"whole{at} shared") for at in range(3)]
    plan = plan_for(lane(jobs=jobs), cache=ROOMY, holders={"shared": "other"}, loads={"other": holders_load})
    assert [pick.forward_to for pick in plan.picks] == ["other"] * forwarded + [None] * (3 - forwarded)


def test_a_full_cache_takes_its_own_sessions_and_one_job_to_have_at_hand():
    lanes = lane("new"), lane(affinity="me", size=2)
    plan = plan_for(*lanes, cache=FULL)
    assert (taken(plan), plan.may_idle) == ({"me": 2, "new": 1}, False)
    assert taken(plan_for(*lanes, cache=CacheRoom(0, 1.0, {"new": 0}))) == {"me": 2}
    assert taken(plan_for(*lanes, cache=CacheRoom(0, 1.0, {"new": 1}))) == {"me": 2, "new": 1}
    assert taken(plan_for(*lanes, cache=FULL, idle_loads=[0])) == {"me": 2}


@pytest.mark.parametrize(
    ("one", "allowed"),
    [
        (lane(adapter="a"), ClaimFilter(1, 0, ["a"])),
        (lane(affinity="!me", avoids_me=True), ALLOWED),
        (lane(), ClaimFilter(1, 0, [], last_job=0)),
    ],
)
def test_a_worker_that_cannot_take_a_job_passes_the_wake_up_on(one, allowed):
    plan = plan_for(one, allowed=allowed)
    assert (plan.picks, plan.may_idle, plan.leaves_work, plan.has_more) == ([], False, True, False)


def test_over_the_budget_awaited_jobs_fill_empty_slots_whatever_the_cache_and_their_affinity():
    lanes = [lane(affinity="other", size=1, priority=at, awaited=str(at), owner="idle") for at in range(4)]
    plan = plan_for(*lanes, free=2, spare=2, cache=FULL, is_over_budget=True)
    assert [pick.awaited for pick in plan.picks] == ["0", "1"]


def test_it_looks_again_before_it_takes_a_job_that_hidden_lanes_would_precede():
    plan = plan_for(lane(jobs=[QueuedJob(0, 1), QueuedJob(9, 2)]), lane("b", priority=9), horizon=1)
    assert (taken(plan), plan.has_more) == ({"0": 1}, True)
