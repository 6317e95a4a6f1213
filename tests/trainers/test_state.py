"""A stream's state holds its open tasks."""

import collections
import dataclasses
import datetime
import enum
import io
import itertools
import json
import threading
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import msgspec
import numpy as np
import pydantic
import pytest
import torch
from PIL import Image

from rollq import RollqError
from rollq.training.state import task_as_data, task_from_data
from tests.support.agents import stream_of, text_of, user
from tests.support.streams import both_kinds, ids, numbered, results_of, stream_over


class Plain:
    def __init__(self, name, extra=None):
        self.name, self.extra = name, extra

    def __eq__(self, other):
        return vars(self) == vars(other)


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    parts: tuple


class Pair(NamedTuple):
    left: int
    right: Plain


class Model(pydantic.BaseModel):
    tests: set[str]


class Struct(msgspec.Struct):
    where: Path


Level = enum.IntEnum("Level", "EASY HARD")
TASKS = [
    None,
    {"text": "é\0", "ids": [1, 2**70], "$class": "os:system"},
    {1: b"\xff", (2, 3): frozenset("ab")},
    Pair(1, Plain("x", Slotted((1, [2])))),
    Model(tests={"a"}),
    Struct(Path("a/b")),
    SimpleNamespace(level=Level.HARD, when=datetime.datetime(2020, 1, 2, 3)),
    collections.Counter("aab"),
    np.float32(0.1),
    Decimal("1.10"),
    Image.new("RGB", (3, 2), "red"),
]


def through_json(state):
    return json.loads(json.dumps(state))


@pytest.mark.parametrize("task", TASKS, ids=lambda task: type(task).__name__)
def test_a_task_comes_back_equal_and_of_its_class(task):
    again = task_from_data(through_json(task_as_data(task)))
    assert again == task and type(again) is type(task)


def test_an_array_keeps_its_type():
    again = task_from_data(through_json(task_as_data(np.arange(6, dtype=np.uint8).reshape(2, 3))))
    assert (again.dtype, again.tolist()) == (np.uint8, [[0, 1, 2], [3, 4, 5]])


def test_what_is_more_than_data_is_not_saved():
    (cycle := []).append(cycle)
    for task in (Plain("x", threading.Lock()), Plain("x", len), cycle, "x" * 2**23, collections.defaultdict(list)):
        assert task_as_data(task) is None


@pytest.mark.parametrize("name", ["os:mkdir", "subprocess:Popen", "builtins:open", "antigravity:x"])
def test_loading_calls_nothing_that_a_state_names(tmp_path, name):
    with pytest.raises(LookupError):
        task_from_data([{"$class": name, "$content": str(tmp_path / "made")}])
    assert not (tmp_path / "made").exists()


@both_kinds
async def test_a_curriculum_goes_on_from_its_own_state(client, fleet, kind):
    await fleet.start()
    drawn = itertools.count()
    first = stream_over(kind, client, ({"id": next(drawn)} for _ in range(99)))
    seen = ids(await anext(first))
    torch.save(first.state_dict(), file := io.BytesIO())
    # The first stream takes more tasks before it crashes, which the restored curriculum does not give again.
    await anext(first), await anext(first)
    await first.close()
    second = stream_over(kind, client, ({"id": index} for index in range(100, 104)))
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True), skip=False)
    groups = [group async for groups in second for group in groups]
    assert sorted(seen + ids(groups)) == [0, 1, 2, 3, 100, 101, 102, 103]
    for id, group in zip(ids(groups), groups, strict=True):
        assert all(f"task {id}" in text_of(result.prompt_ids) for result in results_of(group))


@both_kinds
async def test_a_changed_source_is_skipped_as_far_as_before_and_said_to_be(client, fleet, caplog, kind):
    await fleet.start()
    first = stream_over(kind, client, numbered(6))
    seen, state = ids(await anext(first)), through_json(first.state_dict())
    await first.close()
    stream_over(kind, client, numbered(6)).load_state_dict(state)
    assert "skip=False" not in caplog.text
    (second := stream_over(kind, client, numbered(16)[10:])).load_state_dict(state)
    assert sorted(seen + [id async for groups in second for id in ids(groups)]) == [0, 1, 2, 3, 14, 15]
    assert "skip=False" in caplog.text


@pytest.mark.parametrize("extra", [None, threading.Lock()], ids=["data", "more than data"])
async def test_an_episodes_task_is_that_of_its_transcript(client, fleet, caplog, extra):
    await fleet.start()

    async def solve(episode, task):
        await episode.chat([user(task.name)])
        return 1

    def stream(word):
        return stream_of(client, [Plain(f"{word} {index}", extra) for index in range(4)], solve, max_staleness=1)

    first = stream("old")
    await anext(first)
    state = through_json(first.state_dict())
    assert ("the state lacks task" in caplog.text) == bool(extra)
    assert len([groups async for groups in first]) == 3
    (second := stream("new")).load_state_dict(state)
    episodes = [episode async for (group,) in second for episode in group]
    assert all(episode.task.name in text_of(episode.turns[0].prompt_ids) for episode in episodes)
    assert sum(episode.task.name.startswith("old") for episode in episodes) == (0 if extra else 2)
    if extra:
        with pytest.raises(RollqError, match=r"the state lacks task \d, which"):
            stream("new").load_state_dict(state, skip=False)


@both_kinds
async def test_the_step_counts_on_with_another_batch_size(client, fleet, kind):
    await fleet.start()
    first = stream_over(kind, client, numbered(20), batch_size=1)
    for _ in range(6):
        await anext(first)
    state = first.state_dict()
    await first.close()
    (second := stream_over(kind, client, numbered(20), batch_size=2)).load_state_dict(state)
    await anext(second)
    assert second.metrics()["rollq/step"] == 7


@both_kinds
@pytest.mark.parametrize("smaller", [{"batch_size": 2}, {"max_staleness": 0}])
async def test_a_restore_with_a_smaller_window_loses_no_task(client, fleet, kind, smaller):
    await fleet.start()
    options = {"batch_size": 4, "max_staleness": 2}
    first = stream_over(kind, client, numbered(16), **options)
    seen, state = ids(await anext(first)), first.state_dict()
    await first.close()
    (second := stream_over(kind, client, numbered(16), **options | smaller)).load_state_dict(state)
    assert sorted(seen + [id async for groups in second for id in ids(groups)]) == list(range(16))


async def test_an_unchanged_source_gives_its_own_tasks_and_no_copies(client, fleet):
    await fleet.start()
    tasks = numbered(4, shared=Plain("sandbox"))
    first = stream_over("episodes", client, tasks)
    await anext(first)
    state = through_json(first.state_dict())
    await first.close()
    (second := stream_over("episodes", client, tasks)).load_state_dict(state)
    assert [group[0].task["shared"] is tasks[0]["shared"] for group in await anext(second)] == [True, True]
