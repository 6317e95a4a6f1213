"""Seeded agents that do all that a harness may do to a history. The model must read exactly what each has sent."""

import random

import numpy as np
import pytest

from rollq import Sampling, collate
from rollq_schemas.errors import RedisUnavailable
from rollq_worker.engines.sim.generation import SimGeneration
from tests.support.agents import DIALECTS, in_dialect, stream_of, text_of, transcript, user

MOVES = ["grow"] * 5 + ["go back", "mask", "retry", "respell", "begin", "change dialect", "slide", "make up a reply"]


def experts_of(tokens):
    """Rows that depend on all tokens so far, so that one from another branch shows."""
    sums = np.cumsum(np.asarray(tokens, np.int64) * (np.arange(len(tokens)) % 5 + 1))
    return (np.stack([sums, sums + 1, sums // 8, sums // 8 + 1], 1) % 8).reshape(-1, 2, 2).astype(np.uint8)


def changed(move, histories, chance):
    history = chance.choice(histories)
    if move == "go back":
        histories.append(history := [*history[: chance.randrange(len(history)) // 2 * 2], user(chance.choice("ab"))])
    elif move == "begin":
        histories.append(history := [user(chance.choice(["task", "z" * 300]))])
    elif move == "mask":
        history[at] = history[at := chance.randrange(len(history))] | {"content": "masked"}
    elif move == "slide":
        del history[1:3]
    elif move == "make up a reply":
        history += [{"role": "assistant", "content": "made up"}, user("so")]
    return history


@pytest.mark.parametrize("reply_length", [1, 4])
async def test_every_turn_and_row_is_exact_through_runs_that_depart_from_their_record(
    client, fleet, monkeypatch, reply_length
):
    def rows(generation, routing, first, simulated=SimGeneration._experts):
        return experts_of(generation.sequence())[first:][: len(simulated(generation, routing, first))]

    monkeypatch.setattr(SimGeneration, "_experts", rows)
    await fleet.start(sim_experts="2x2x8")
    sent, runs = {}, {}

    async def solve(episode, task):
        run = runs[task] = runs.get(task, 0) + 1
        chance, fate = random.Random(f"{reply_length} {task}"), random.Random(f"{task} {run}")
        histories, dialect, sent[task] = [[user("task")]], chance.choice(DIALECTS), []
        departs_at, ends_at = fate.randrange(30), fate.randrange(16) if run <= task % 3 else None
        for step in range(16):
            chance = fate if step == departs_at else chance
            if step == ends_at:
                raise RedisUnavailable("this runs the agent again")
            move, model = chance.choice(MOVES), "small" if step and chance.random() < 0.15 else "policy"
            history = messages = changed(move, histories, chance)
            dialect = chance.choice(DIALECTS) if move == "change dialect" else dialect
            if move == "respell" and dialect != "completions":
                messages = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in history]
            reply = await in_dialect(dialect, episode.base_url, model=model)(messages)
            sent[task].append((transcript(history) + "\nassistant: ", reply["content"], model))
            history += [] if move == "retry" else [reply, user(chance.choice(["a", "b", "y" * 200]))]
        return 1

    options = {"group_size": 1, "batch_size": 15, "sampling": Sampling(max_tokens=reply_length)}
    for (episode,) in await anext(stream_of(client, range(15), solve, **options)):
        turns = [(text_of(turn.prompt_ids), turn.rollouts[0].text, turn.meta["model"]) for turn in episode.turns]
        assert turns == sent[episode.task]
        batch = collate([episode], pad_id=0)
        assert batch.loss_mask.sum() == sum(len(reply) for _, reply, model in turns if model == "policy")
        for tokens, length, experts in zip(batch.input_ids, batch.attention_mask.sum(1), batch.experts, strict=True):
            assert np.array_equal(experts[: length - 1], experts_of(tokens[: length - 1]))
    assert sum(runs.values()) >= 30
