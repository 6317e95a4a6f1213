"""The four dialects of an episode, as far as plain text goes. A message is one line, and a token is a byte."""

from typing import Any

import msgspec
import numpy as np

from rollq_schemas.episodes import COMPLETIONS_ROUTE, MESSAGES_FIELD
from rollq_schemas.jobs import ANTHROPIC_ROUTE, RESPONSES_ROUTE, Sampling
from rollq_schemas.results import Rollout, Tokens

Json = dict[str, Any]


def tokens_of(prompt: Any, options: Json) -> Tokens:
    """`options` are those of the chat template."""
    if not isinstance(prompt, str):
        prompt = "\n".join(f"{message['role']}: {_text_of(message.get('content'))}" for message in prompt)
        if not options.get("continue_final_message"):
            prompt += "\nassistant: " if options.get("add_generation_prompt", True) else "\n"
    return np.frombuffer(prompt.encode(), np.uint8).astype(np.int32)


def prompt_of(path: str, body: Json) -> Tokens:
    prompt = body[MESSAGES_FIELD.get(path, "messages")]
    if path == COMPLETIONS_ROUTE:
        return tokens_of(prompt, {}) if isinstance(prompt, str) else np.array(prompt, np.int32)
    system = [{"role": "system", "content": body[name]} for name in ("system", "instructions") if body.get(name)]
    return tokens_of(system + ([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt), body)


def sampling_of(body: Json) -> Sampling:
    length = body.get("max_tokens") or body.get("max_completion_tokens") or body.get("max_output_tokens")
    asked = {name: body[name] for name in ("temperature", "seed", "stop") if body.get(name) is not None}
    return msgspec.convert(asked | {"max_tokens": length}, Sampling)


def answer(path: str, rollout: Rollout, read: int, written: int) -> Json:
    text, usage = rollout.text, {"input_tokens": read, "output_tokens": written}
    if path == ANTHROPIC_ROUTE:
        reason = "max_tokens" if rollout.finish_reason == "length" else "end_turn"
        return _message("text", text) | {"stop_reason": reason, "usage": usage}
    if path == RESPONSES_ROUTE:
        output = [_message("output_text", text) | {"id": "msg", "status": "completed"}]
        return {"object": "response", "status": "completed", "output": output, "usage": usage}
    reply: Json = {"text": text} if path == COMPLETIONS_ROUTE else {"message": {"role": "assistant", "content": text}}
    return {
        "object": "text_completion" if path == COMPLETIONS_ROUTE else "chat.completion",
        "created": 0,
        "choices": [{"index": 0, **reply, "finish_reason": rollout.finish_reason}],
        "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
    }


def _message(kind: str, text: str | None) -> Json:
    return {"type": "message", "role": "assistant", "content": [{"type": kind, "text": text}]}


def _text_of(content: Any) -> Any:
    if isinstance(content, list):
        return "".join(part.get("text") or _text_of(part.get("content", "")) for part in content)
    return content
