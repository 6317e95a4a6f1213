"""What an episode's turn needs of vLLM's routes: a body that they take, and an answer whatever the policy writes.

vLLM answers with an error if it cannot parse a sample, and for some samples it gives output that it refuses as input.
Either would cost the episode its reward, and so the policy would never learn to write otherwise. The agent gets such a
sample as plain text instead.
"""

import time
from typing import Any

import msgspec

from rollq_schemas.jobs import ANTHROPIC_ROUTE, RESPONSES_ROUTE

# Harmony's parser makes these of a message to any recipient that is none of the request's functions.
_NEVER_INPUT = ("mcp_call", "web_search_call")


def with_thinking_switched(body: dict[str, Any]) -> dict[str, Any]:
    """vLLM 0.30 ignores Anthropic's `thinking`, and later ones refuse its budget without a reasoning parser.

    So the budget leaves the body, and `thinking_budget` sets it.
    """
    match body.get("thinking"), body.get("chat_template_kwargs") or {}:
        case {"type": "enabled" | "adaptive" | "disabled" as kind}, dict(options):
            thinks = kind != "disabled"
            return body | {
                "thinking": {"type": "adaptive" if thinks else "disabled"},
                "chat_template_kwargs": {"enable_thinking": thinks} | options,
            }
    return body


def can_be_sent_back(path: str, answer: bytearray) -> bool:
    items = msgspec.json.decode(answer)["output"] if path == RESPONSES_ROUTE else []
    return not any(
        item["type"] in _NEVER_INPUT or (item["type"] == "message" and not item["content"]) for item in items
    )


def plain_answer(path: str, id: str, model: str, final: Any) -> bytes:
    """The answer of a route whose parser has found neither reasoning nor a tool call in the sample."""
    (output,) = final.outputs
    text, is_cut, now = output.text, output.finish_reason == "length", int(time.time())
    read, written = len(final.prompt_token_ids), len(output.token_ids)
    usage = {"input_tokens": read, "output_tokens": written}
    answer: dict[str, Any]
    if path == ANTHROPIC_ROUTE:
        answer = {"id": f"msg_{id}", "type": "message", "role": "assistant", "usage": usage}
        answer |= {"content": [{"type": "text", "text": text}], "stop_reason": "max_tokens" if is_cut else "end_turn"}
    elif path == RESPONSES_ROUTE:
        status, part = "incomplete" if is_cut else "completed", {"type": "output_text", "text": text, "annotations": []}
        answer = {
            "id": f"resp_{id}",
            "object": "response",
            "created_at": now,
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [
                {"id": f"msg_{id}", "type": "message", "role": "assistant", "status": status, "content": [part]}
            ],
            "usage": usage | {"total_tokens": read + written},
        }
    else:
        choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": output.finish_reason}
        answer = {"id": f"chatcmpl-{id}", "object": "chat.completion", "created": now, "choices": [choice]}
        answer["usage"] = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    return msgspec.json.encode(answer | {"model": model})
