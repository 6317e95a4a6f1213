"""Requests whose worker is taken away in mid-answer."""

import asyncio
import json
import re

import numpy as np

from rollq import Sampling
from tests.support.gateway import ok
from tests.support.models import assert_matches, make_tokenizer
from tests.support.waiting import freeze_after_progress, until

HELLO = [{"role": "user", "content": "hello"}]


async def hand_back(rig, _id):
    await rig.client.pause("handback")


async def across_a_handover(rig, http, path, id, take_away=hand_back, **body):
    """The response's text, and the job's result."""
    asking = asyncio.create_task(http.post(path, json=body, headers={"x-request-id": id}))
    await until(lambda: rig.client.jobs([id]))
    await freeze_after_progress(rig.client, [id])
    await take_away(rig, id)
    await rig.client.resume()
    response = await asking
    ok(response)
    return response.text, await rig.client.result(id)


def events_of(text):
    data = [line.removeprefix("data: ") for line in text.split("\n") if line.startswith("data: ")]
    assert data.count("[DONE]") == (data[-1] == "[DONE]")
    return [json.loads(one) for one in data if one != "[DONE]"]


async def check_a_streamed_chat(rig, http, tokens, take_away=hand_back):
    """Two samples with their likeliest tokens, where nothing is repeated or dropped."""
    body = {"messages": HELLO, "n": 2, "max_tokens": tokens, "ignore_eos": True, "logprobs": True, "top_logprobs": 2}
    body |= {"stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True, "seed": 1}
    text, result = await across_a_handover(rig, http, "/v1/chat/completions", take_away.__name__, take_away, **body)
    events = events_of(text)
    assert_matches(result, rig.models)
    assert len({event["created"] for event in events}) == 1 and events[-1]["usage"]["completion_tokens"] == 2 * tokens
    assert any(rollout.continued for rollout in result.rollouts)
    for index, rollout in enumerate(result.rollouts):
        own = [choice for event in events for choice in event["choices"] if choice["index"] == index]
        assert [token for choice in own for token in choice.get("token_ids") or ()] == rollout.token_ids.tolist()
        assert "".join(choice["delta"].get("content") or "" for choice in own) == rollout.text
        assert [choice["delta"].get("role") for choice in own].count("assistant") == 1
        scores = [entry["logprob"] for choice in own for entry in (choice["logprobs"] or {}).get("content", ())]
        assert np.array_equal(np.float32(scores), rollout.logprobs) and rollout.restarted == 0


async def assert_a_stop_string_cuts(rig, prompt):
    """A greedy rollout is made again with a word of its own text as the stop string."""
    greedy, tokenizer = {"max_tokens": 24, "temperature": 0, "ignore_eos": True}, make_tokenizer()
    (whole,) = await rig.client.generate([prompt], Sampling(**greedy), timeout=120)
    tokens = whole.rollouts[0].token_ids.tolist()
    words = [tokenizer.decode(token) for token in tokens[:-1]]
    stop = max((word for word in words if re.fullmatch(r"[ -~]+", word)), key="".join(words).index)
    end = next(count for count in range(1, len(tokens)) if stop in tokenizer.decode(tokens[:count]))
    (result,) = await rig.client.generate([prompt], Sampling(**greedy, stop=[stop]), timeout=120)
    (rollout,) = result.rollouts
    assert (rollout.token_ids.tolist(), rollout.stop_reason) == (tokens[:end], stop)
    assert_matches(result, rig.models)
