"""The simulated engine's chat: a template with one line a message, and a token for each byte."""

import asyncio
from typing import Any

import msgspec
import numpy as np

from rollq_schemas.jobs import Sampling
from rollq_schemas.results import Tokens
from rollq_worker.engines.base import Engine, Exchange, Rejected, Request, Tokenizer

BYTES = Tokenizer(lambda ids: bytes(id % 256 for id in ids).decode(errors="replace"), lambda text: [*text.encode()])


def tokens_of(prompt: Any, options: dict[str, Any]) -> Tokens:
    """`options` are those of the chat template."""
    if not isinstance(prompt, str):
        prompt = "\n".join(f"{message['role']}: {message.get('content')}" for message in prompt)
        if not options.get("continue_final_message"):
            prompt += "\nassistant: " if options.get("add_generation_prompt", True) else "\n"
    return np.frombuffer(prompt.encode(), np.uint8).astype(np.int32)


async def answer(engine: Engine, exchange: Exchange) -> None:
    body, sampling = exchange.request.body, exchange.sampling
    if exchange.request.path != "/v1/chat/completions" or sampling is None or not isinstance(body, dict):
        raise Rejected("unsupported", "this worker's engine answers no API requests but an episode's chat; use vLLM")
    try:
        prompt = await exchange.prompt_for(tokens_of(body["messages"], body), BYTES)
    except (KeyError, TypeError) as error:
        raise Rejected("invalid_request", "every message needs a role") from error
    room = engine.info.context - len(prompt)
    rollout = exchange.open_sample(0, prompt, sampling, constrained=False, has_extras=False).rollout
    tokens = rollout.token_count
    if rollout.finish_reason == "abort":
        generation = await engine.start(_request(exchange, prompt, rollout.token_ids, sampling, room))
        exchange.record(0, generation)
        rollout = await asyncio.shield(generation.outcome())
        tokens += rollout.token_count
    message = {"role": "assistant", "content": rollout.text}
    usage = {"prompt_tokens": len(prompt), "completion_tokens": tokens}
    completion = {
        "id": f"chatcmpl-{exchange.job.id}",
        "object": "chat.completion",
        "created": 0,
        "model": engine.info.model,
        "choices": [{"index": 0, "message": message, "finish_reason": rollout.finish_reason}],
        "usage": usage | {"total_tokens": sum(usage.values())},
    }
    exchange.respond(200, "application/json")
    exchange.write(msgspec.json.encode(completion))


def _request(exchange: Exchange, prompt: Tokens, earlier: Tokens, sampling: Sampling, room: int) -> Request:
    return Request(
        prompt=prompt,
        earlier=earlier,
        sampling=sampling,
        max_tokens=min(room, sampling.max_tokens or room),
        seed=sampling.seed,
        text=True,
        experts_start=exchange.experts_start,
        priority=exchange.job.priority,
        cache_salt=exchange.cache_salt,
        adapter=exchange.adapter[1] if exchange.adapter else None,
    )
