"""Agents for the benchmarks of the KV cache: what they do, and the ways in which they reach an engine."""

import asyncio
import time
import uuid
from typing import NamedTuple

import numpy as np

from rollq import Sampling, Session
from rollq_worker.engines.base import Request

BLOCK = 128


class Turn(NamedTuple):
    given: int
    sampled: int
    tool_seconds: float
    """The agent waits this long before the turn."""


class Outcome(NamedTuple):
    episodes_per_second: float
    prefill: float
    """Computed prompt tokens, over those that an endless cache would leave to compute."""
    nine_in_ten: float
    """Episodes a second up to the time at which 90% had ended."""


def even_agents(seed, count, tool_seconds=0.0):
    """Six turns of 320 given and 32 sampled tokens. Tool times are log-normal, with this median and a sigma of 1."""
    random = np.random.default_rng(seed)
    return [[Turn(320, 32, bool(at) * tool_seconds * random.lognormal()) for at in range(6)] for _ in range(count)]


def heavy_tailed_agents(seed, count, tool_seconds):
    random = np.random.default_rng(seed)

    def draw(median, sigma, most):
        return min(most, random.lognormal(np.log(median), sigma))

    def turn(at):
        given, sampled = 1 + int(draw(500, 0.6, 1200)), 1 + int(draw(24, 0.8, 200))
        return Turn(given, sampled, bool(at) * tool_seconds * draw(1, 1.2, 30))

    return [[turn(at) for at in range(1 + int(draw(5, 0.6, 15)))] for _ in range(count)]


def context_tokens(agents):
    return sum(turn.given + turn.sampled for agent in agents for turn in agent)


def least_prefill(agents):
    """A cache holds whole blocks only, and never a turn's last token."""
    total = 0
    for agent in agents:
        context = 0
        for turn in agent:
            total += context + turn.given - max(0, context - 1) // BLOCK * BLOCK
            context += turn.given + turn.sampled
    return total


def through_rollq(client):
    def new_chat():
        session = None

        async def chat(given, sampled):
            nonlocal session
            if session is None:
                session = Session(given)
            else:
                session.extend(given)
            prompt = len(session.token_ids)
            rollout = await session.generate(client, Sampling(max_tokens=sampled, ignore_eos=True))
            return prompt - rollout.cached_tokens

        return chat

    return new_chat


def over_http(http, url):
    def new_chat():
        tokens, headers = [], {"x-session-id": uuid.uuid4().hex}

        async def chat(given, sampled):
            tokens.extend(given.tolist())
            body = {"prompt": tokens, "max_tokens": sampled, "ignore_eos": True, "return_token_ids": True}
            async with http.post(f"{url}/v1/completions", json=body | {"model": "m"}, headers=headers) as reply:
                assert reply.ok, await reply.text()
                answer = await reply.json()
            tokens.extend(answer["choices"][0]["token_ids"])
            usage = answer["usage"]
            return usage["prompt_tokens"] - (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0)

        return chat

    return new_chat


def hashed_to(engines, seed):
    """Each agent stays with an engine drawn at random, as under consistent hashing with an even ring."""
    random = np.random.default_rng(seed)

    def new_chat():
        engine, tokens = engines[random.integers(len(engines))], np.empty(0, np.int32)

        async def chat(given, sampled):
            nonlocal tokens
            prompt, sampling = np.concatenate([tokens, given]), Sampling(max_tokens=sampled)
            request = Request(prompt, prompt[:0], sampling, sampled, None, False, None, 0, "", None)
            rollout = await (await engine.start(request)).outcome()
            tokens = np.concatenate([prompt, rollout.token_ids])
            return len(prompt) - rollout.cached_tokens

        return chat

    return new_chat


async def run_agents(agents, new_chat, at_once=None):
    """Every run has tokens of its own, so it finds nothing of an earlier one in a cache."""
    random, places, endings = np.random.default_rng(), asyncio.Semaphore(at_once or len(agents)), []

    async def act(agent):
        async with places:
            chat, computed = new_chat(), 0
            for turn in agent:
                await asyncio.sleep(turn.tool_seconds)
                computed += await chat(random.integers(0, 256, turn.given, np.int32), turn.sampled)
        endings.append(time.monotonic() - began)
        return computed

    began = time.monotonic()
    computed = sum(await asyncio.gather(*map(act, agents)))
    most = -(-9 * len(agents) // 10)
    return Outcome(len(agents) / endings[-1], computed / least_prefill(agents), most / endings[most - 1])
