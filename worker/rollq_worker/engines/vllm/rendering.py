"""Text and chat prompts as tokens.

A trainer renders a chat with transformers, so that is used here too: vLLM's renderer first rewrites the messages,
and drops the fields that it does not know. It is left with images, and with tokenizers of its own.
"""

import asyncio
import contextlib
import json
import logging
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Any

import numpy as np
from transformers import AutoTokenizer
from vllm.renderers.hf import HfRenderer, resolve_chat_template
from vllm.renderers.params import ChatParams

from rollq_schemas.jobs import Job
from rollq_schemas.results import Tokens
from rollq_schemas.text import describe
from rollq_worker.engines.base import Rejected, RejectedHere, Rendered

log = logging.getLogger("rollq")

Message = dict[str, Any]


@lru_cache(maxsize=1)
def operators_template(flag: str | None) -> Any:
    # The function's own module differs between releases, but this module imports it in all of them.
    from vllm.entrypoints.launchers.api_server.app_state import load_chat_template

    return load_chat_template(flag)


class Renderer:
    def __init__(self, renderer: Any, flags: Any, model_config: Any) -> None:
        """This blocks, so call it on a thread."""
        self._renderer = renderer
        self._flags = flags
        self._model_config = model_config
        self._template = operators_template(flags.chat_template)
        self._tokenizer: Any = None
        # A tokenizer cannot be shared between threads.
        self._thread = ThreadPoolExecutor(1, "rollq-chat")
        if renderer.tokenizer is not None and flags.tokenizer_mode in ("auto", "hf", "slow"):
            options = {"revision": model_config.tokenizer_revision, "trust_remote_code": model_config.trust_remote_code}
            try:
                self._tokenizer = AutoTokenizer.from_pretrained(model_config.tokenizer, **options)
            except Exception as error:
                log.warning("chats are rendered by vLLM, as transformers has no tokenizer: %s", describe(error))

    async def render(self, job: Job) -> Rendered:
        if job.chat_template is not None and not self._flags.trust_request_chat_template:
            raise RejectedHere(
                "invalid_job", "a job's chat_template needs workers with `-- --trust-request-chat-template`"
            )
        try:
            rendered = await self._render(job)
        except Exception as error:
            reason = describe(error)
            if "allowed domains" in reason:
                reason = "its image is at a URL that this worker may not fetch; send it as a data: URL"
                raise RejectedHere("invalid_job", f"the prompt cannot be tokenised: {reason}") from error
            code = "context_length" if "context length" in reason else "invalid_job"
            raise Rejected(code, f"the prompt cannot be tokenised: {reason}") from error
        tokens = np.array(rendered["prompt_token_ids"], np.int32)
        return Rendered(tokens, rendered if rendered.get("type") == "multimodal" else None)

    async def text_of(self, tokens: Tokens) -> str:
        if (tokenizer := self._tokenizer or self._renderer.tokenizer) is None:
            raise Rejected("unsupported", "the workers have no tokenizer; leave out prompt_text")
        return str(await self._in_thread(partial(tokenizer.decode, tokens.tolist(), skip_special_tokens=False)))

    async def _render(self, job: Job) -> Any:
        renderer = self._renderer
        if isinstance(job.prompt, str):
            return (await renderer.render_cmpl_async([{"prompt": job.prompt}]))[0]
        messages: Any = job.prompt
        options = {**(self._flags.default_chat_template_kwargs or {}), **(job.chat_template_kwargs or {})}
        options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
        options |= {} if job.tools is None else {"tools": job.tools}
        template = job.chat_template or self._template
        has_template = self._tokenizer is not None and (template or self._tokenizer.chat_template)
        if has_template and not any(map(_has_image, messages)):
            return {"prompt_token_ids": await self._in_thread(self._chat_ids, messages, template, options)}
        content_format = self._flags.chat_template_content_format
        params = ChatParams(
            chat_template=template, chat_template_content_format=content_format, chat_template_kwargs=options
        )
        # Each sample of a group sends the images again, so they must not be left to a cache.
        if self._tokenizer is None or not isinstance(renderer, HfRenderer):
            named = [{"reasoning": m["reasoning_content"], **m} if "reasoning_content" in m else m for m in messages]
            return (await renderer.render_chat_async([named], params, skip_mm_cache=True))[1][0]
        # vLLM loads the images, marks their places in the content, and finds a processor's template.
        rewritten, prompt = await renderer.render_messages_async(messages, params)
        marked = [
            {**m, "content": r["content"]} if _has_image(m) else m for m, r in zip(messages, rewritten, strict=True)
        ]
        template = resolve_chat_template(renderer.tokenizer, template, job.tools, model_config=self._model_config)
        prompt.pop("prompt", None)
        prompt["prompt_token_ids"] = await self._in_thread(self._chat_ids, marked, template, options)
        return (await renderer.render_cmpl_async([prompt], renderer.default_chat_tok_params, skip_mm_cache=True))[0]

    def _in_thread(self, *call: Any) -> Any:
        return asyncio.get_running_loop().run_in_executor(self._thread, *call)

    def _chat_ids(self, messages: list[Message], template: str | None, options: dict[str, Any]) -> Any:
        options = options | {"chat_template": template, "return_dict": False, "return_tensors": None}
        if self._flags.chat_template_content_format == "string":
            messages = [_with_plain_content(message) for message in messages]
        render = partial(self._tokenizer.apply_chat_template, **options)
        # Many templates cannot take OpenAI's forms of content and arguments, which have one plain meaning.
        plain = [_with_parsed_arguments(_with_plain_content(message)) for message in messages]
        try:
            ids = render(messages)
        except Exception:
            if plain == messages:
                raise
            return render(plain)
        if any(map(_parts, messages)):
            with contextlib.suppress(Exception):
                if ids == render([{**m, "content": []} if _parts(m) else m for m in messages]):
                    # The template has passed over the parts, so the model would never see their text.
                    return render([_with_plain_content(message) for message in messages])
        return ids


def _parts(message: Message) -> list[Any]:
    content = message.get("content")
    return [part if isinstance(part, dict) else {} for part in content] if isinstance(content, list) else []


def _has_image(message: Message) -> bool:
    return any(part.get("type") == "image_url" for part in _parts(message))


def _with_plain_content(message: Message) -> Message:
    parts = _parts(message)
    if message.get("content") is None or (parts and all(part.get("type") == "text" for part in parts)):
        return {**message, "content": "\n".join(part["text"] for part in parts)}
    return message


def _with_parsed_arguments(message: Message) -> Message:
    with contextlib.suppress(KeyError, TypeError, ValueError):
        calls = [
            {**call, "function": {**call["function"], "arguments": json.loads(call["function"]["arguments"])}}
            for call in message["tool_calls"]
        ]
        return {**message, "tool_calls": calls}
    return message
