"""Where text and HTTP requests enter vLLM: its renderer, and its own application, which is called with no socket.

vLLM's renderer makes the prompts of API requests and of text, and processes all images. A job's messages must give the
ids that they have in a trainer, so their template is applied by transformers' own tokenizer. vLLM's renderer cannot do
that: it rewrites the messages, drops the fields that it does not know, and for some models ignores the template. It
renders a job's chat only if there is no template, or if `--tokenizer-mode` names one of vLLM's own tokenizers.
"""

import asyncio
import contextlib
import json
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace
from transformers import AutoTokenizer
from vllm.renderers.hf import HfRenderer, load_chat_template, resolve_chat_template
from vllm.renderers.params import ChatParams

from rollq_schemas.codec.images import with_image_urls
from rollq_schemas.episodes import COMPLETIONS_ROUTE
from rollq_schemas.jobs import ANTHROPIC_ROUTE, LENGTH_FIELDS, TOKEN_ROUTE, Job
from rollq_schemas.results import ABORTED, Tokens
from rollq_schemas.runtime.tasks import in_background
from rollq_schemas.text import describe, printable
from rollq_worker.engines.base import Exchange, Rejected, RejectedHere, Rendered
from rollq_worker.engines.vllm import patches, turns
from rollq_worker.engines.vllm.images import Images, placed
from rollq_worker.engines.vllm.recording import CURRENT, RecordingClient, ServedRequest

log = logging.getLogger("rollq")

Message = dict[str, Any]

_GUIDED = ("json", "regex", "choice", "grammar", "whitespace_pattern")
# A handler has this long to notice that its client has gone, and to abort its samples.
_DISCONNECT_SECONDS = 2.0
_ROLLOUT_ROUTES = (
    *("/v1/chat/completions", "/v1/chat/completions/batch", "/v1/completions", "/v1/responses"),
    *(ANTHROPIC_ROUTE, TOKEN_ROUTE, "/invocations"),
)
_JSON = {"content-type": "application/json"}


class Renderer:
    """Turns a job's text or messages into tokens, and its images into the engine's input."""

    def __init__(self, renderer: Any, flags: Any, model_config: Any, images: Images) -> None:
        """This blocks, so call it on a thread."""
        self._renderer = renderer
        self._images = images
        self._flags = flags
        self._model_config = model_config
        self._template = load_chat_template(flags.chat_template)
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
        own = self._images.options
        if own | (job.mm_processor_kwargs or {}) != own and not getattr(self._flags, "trust_request_mm_kwargs", True):
            remedy = "start the workers with the same `-- --mm-processor-kwargs`, or with `--trust-request-mm-kwargs`"
            raise RejectedHere("unsupported", f"its mm_processor_kwargs are not the workers' own; {remedy}")
        try:
            rendered = await self._render(job)
            shown = await self._images.shown(rendered)
            if isinstance(job.prompt, np.ndarray):
                tokens = np.asarray(job.prompt, np.int32)
                rendered = rendered and placed(rendered, tokens)
            else:
                tokens = np.array(rendered["prompt_token_ids"], np.int32)
            self._images.check(tokens, rendered)
        except Exception as error:
            # vLLM raises one type for all of these, so only its words tell them apart.
            reason = describe(error)
            if "allowed domains" in reason:
                reason = "its image is at a URL that this worker may not fetch; send it as a data: URL"
                raise RejectedHere("invalid_job", f"the prompt cannot be tokenised: {reason}") from error
            code = "context_length" if "context length" in reason else "invalid_job"
            raise Rejected(code, f"the prompt cannot be tokenised: {reason}") from error
        return Rendered(tokens, rendered if rendered.get("type") == "multimodal" else None, shown)

    async def text_of(self, tokens: Tokens) -> str:
        if (tokenizer := self._tokenizer or self._renderer.tokenizer) is None:
            raise Rejected("unsupported", "the workers have no tokenizer; leave out prompt_text")
        return str(await self._in_thread(partial(tokenizer.decode, tokens.tolist(), skip_special_tokens=False)))

    async def _render(self, job: Job) -> Any:
        renderer, extras = self._renderer, {"mm_processor_kwargs": job.mm_processor_kwargs}
        if isinstance(job.prompt, np.ndarray):
            # A chat of the images alone shows what the engine makes of them.
            chat = job.images and with_image_urls([{"role": "user", "content": job.images}])
            return await self._render(replace(job, prompt=chat)) if chat else {}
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
        # Each sample of a group sends the images again, so they must not be left to vLLM's cache of them.
        if self._tokenizer is None or not isinstance(renderer, HfRenderer):
            named = [{"reasoning": m["reasoning_content"], **m} if "reasoning_content" in m else m for m in messages]
            return (await renderer.render_chat_async([named], params, prompt_extras=extras, skip_mm_cache=True))[1][0]
        # vLLM loads the images, marks their places in the content, and finds a processor's template.
        rewritten, prompt = await renderer.render_messages_async(messages, params)
        marked = [
            {**m, "content": r["content"]} if _has_image(m) else m for m, r in zip(messages, rewritten, strict=True)
        ]
        template = resolve_chat_template(renderer.tokenizer, template, job.tools, model_config=self._model_config)
        prompt.pop("prompt", None)
        prompt["prompt_token_ids"] = await self._in_thread(self._chat_ids, marked, template, options)
        return (
            await renderer.render_cmpl_async([prompt | extras], renderer.default_chat_tok_params, skip_mm_cache=True)
        )[0]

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
    """Arguments that are no JSON stay as they are. vLLM would put `{}` in their place, and so change the prompt."""
    with contextlib.suppress(KeyError, TypeError, ValueError):
        calls = [
            {**call, "function": {**call["function"], "arguments": json.loads(call["function"]["arguments"])}}
            for call in message["tool_calls"]
        ]
        return {**message, "tool_calls": calls}
    return message


def _build_app(flags: Any, tasks: Any, model_config: Any) -> Any:
    from vllm.entrypoints.launchers.app import build_app
    from vllm.entrypoints.serve.dev.server_info.api_router import attach_router

    # Checking API keys is the gateway's task. With this variable set, vLLM would refuse the worker's own calls.
    os.environ.pop("VLLM_API_KEY", None)
    # A response that one worker kept could not be found by the next request, so vLLM is to refuse what needs one.
    os.environ.pop("VLLM_ENABLE_RESPONSES_API_STORE", None)
    # With this set, a plugin would load any adapter that a request names, unchecked and unknown to the queue.
    os.environ.pop("VLLM_ALLOW_RUNTIME_LORA_UPDATING", None)
    flags.enable_scale_out = True
    attach_router(app := build_app(flags, tasks, model_config))
    patches.add_a_stand_in_server(app)
    return app


def _modernised(path: str, body: dict[str, Any]) -> dict[str, Any]:
    """The request with the meaning that earlier releases of vLLM gave it."""
    if path == COMPLETIONS_ROUTE and isinstance(body.get("logprobs"), bool):
        # SkyRL's Tinker server sends `true`, which vLLM once read as 1 and now refuses.
        body = body | {"logprobs": int(body["logprobs"])}
    # vLLM ignores the `guided_*` fields, which would leave the output unconstrained.
    guided = {name: body[f"guided_{name}"] for name in _GUIDED if body.get(f"guided_{name}") is not None}
    body = {name: value for name, value in body.items() if not name.startswith("guided_")}
    if guided:
        body["structured_outputs"] = body.get("structured_outputs") or guided
    return body


def _least_limit(body: dict[str, Any]) -> int:
    """vLLM refuses a limit that is below `min_tokens`, or that leaves no room after the budget for thinking."""
    match body:
        case {"thinking": {"budget_tokens": int(budget)}}:
            return max(budget + 1, _least_limit(body | {"thinking": None}))
        case {"min_tokens": int(least)}:
            return max(least, 1)
    return 1


class FrontEnd:
    """Answers API requests."""

    def __init__(self, llm: Any, flags: Any, client: RecordingClient, cap_max_tokens: bool) -> None:
        self._llm = llm
        self._flags = flags
        self._client = client
        self._cap_max_tokens = cap_max_tokens
        self._starting: asyncio.Task[Any] | None = None
        self._requests_by_adapter = Counter[str]()

    async def serve(self, exchange: Exchange) -> None:
        app, job, request = await self._app(), exchange.job, exchange.request
        call, body = ServedRequest(exchange, records=False), request.body
        headers = _JSON | {"x-request-id": job.id, "x-session-id": job.session or ""}
        headers.update((*request.headers.items(), *(job.trace or {}).items()))
        if isinstance(body, dict):
            if body.get("request_id"):
                del headers["x-request-id"]
            body = msgspec.json.encode(self._prepared(call, body))
        if exchange.is_aborted and not call.records:
            # Only a sample has tokens so far. A beam search or an embedding has no part that could be answered.
            raise Rejected(ABORTED.code, ABORTED.message)
        token, answer = CURRENT.set(call), bytearray()

        def write(data: bytes) -> None:
            exchange.write(data)
            answer.extend(data if call.reply else b"")

        try:
            with self._knowing(app, exchange.adapter[0]) if exchange.adapter else contextlib.nullcontext():
                status = await _call(app, request.path, "", headers, body, exchange.respond, write)
        finally:
            CURRENT.reset(token)
        name = self._flags.served_model_name[0]
        if status is None:
            raise Rejected("unsupported", f"{printable(name)} cannot serve {request.path}; use a queue whose model can")
        if call.reply and not (status == 200 and turns.can_be_sent_back(request.path, answer)):
            log.info("job %s: vLLM made no usable answer of the sample, so the agent gets it as plain text", job.id)
            exchange.respond(200, _JSON["content-type"])
            exchange.write(turns.plain_answer(request.path, job.id, job.adapter or name, call.reply))

    @contextlib.contextmanager
    def _knowing(self, app: Any, adapter: str) -> Iterator[None]:
        """vLLM knows an adapter's name only while it has a request for it, since a trainer may use each name once."""
        self._requests_by_adapter[adapter] += 1
        patches.set_adapter_name(app, adapter, is_known=True)
        try:
            yield
        finally:
            self._requests_by_adapter -= Counter([adapter])
            patches.set_adapter_name(app, adapter, is_known=adapter in self._requests_by_adapter)

    async def answer_at_once(self, path: str, query: str, body: dict[str, Any] | None) -> tuple[int, str]:
        answer, data = bytearray(), None if body is None else msgspec.json.encode(self._completed(path, body))
        status = await _call(await self._app(), path, query, _JSON, data, lambda *_: None, answer.extend)
        return status or 404, answer.decode()

    async def _app(self) -> Any:
        # The app is built at the first request, because a fleet that only makes rollouts need not pay for it.
        self._starting = self._starting or asyncio.create_task(self._start())
        return await asyncio.shield(self._starting)

    async def _start(self) -> Any:
        from vllm.entrypoints.launchers.api_server.app_state import init_app_state

        tasks = await self._llm.get_supported_tasks()
        app = await in_background(_build_app, self._flags, tasks, self._llm.model_config)
        await init_app_state(self._client, app.state, self._flags, tasks)
        patches.keep_system_messages_in_place(app, self._llm, load_chat_template(self._flags.chat_template))
        return app

    def _completed(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        """An episode's calls name no model, and only Anthropic's routes insist on one."""
        named = {"model": self._flags.served_model_name[0]} if path.startswith(ANTHROPIC_ROUTE) else {}
        return named | _modernised(path, body)

    def _prepared(self, call: ServedRequest, body: dict[str, Any]) -> dict[str, Any]:
        exchange = call.exchange
        body = self._completed(exchange.request.path, body)
        call.records = exchange.request.path in _ROLLOUT_ROUTES and not body.get("use_beam_search")
        if exchange.sampling is not None:
            # The limit of an episode's turn is in its job, and one in the body is only a placeholder.
            body = turns.with_thinking_switched(body) if exchange.request.path == ANTHROPIC_ROUTE else body
        elif self._cap_max_tokens and call.records:
            asked = [body[name] for name in LENGTH_FIELDS if type(body.get(name)) is int and body[name] > 0]
            if asked:
                call.max_tokens = min(asked)
                # Ask for few tokens, to pass vLLM's check of the context. `RecordingClient` restores the limit.
                body |= {name: min(_least_limit(body), *asked) for name in LENGTH_FIELDS if name in body}
        if exchange.adapter is not None:
            # vLLM only gets the name here. `RecordingClient` puts in the real adapter.
            body["model"] = exchange.adapter[0]
        return body


async def _call(
    app: Any,
    path: str,
    query: str,
    headers: dict[str, str],
    body: bytes | None,
    respond: Callable[[int, str], None],
    write: Callable[[bytes], None],
) -> int | None:
    """Make one ASGI request, a GET if it has no body. Returns its status, or None if there is no such route."""
    status, unread, gone = 0, [body or b""], asyncio.Event()

    async def receive() -> dict[str, Any]:
        if unread:
            return {"type": "http.request", "body": unread.pop(), "more_body": False}
        await gone.wait()
        return {"type": "http.disconnect"}

    async def send(message: dict[str, Any]) -> None:
        nonlocal status
        if message["type"] == "http.response.start":
            status = message["status"]
            respond(status, dict(message["headers"]).get(b"content-type", b"").decode())
        else:
            write(message.get("body", b""))

    scope = {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.4"},
        "http_version": "1.1",
        "method": "GET" if body is None else "POST",
        "scheme": "http",
        "path": path,
        "query_string": query.encode(),
        "headers": [(name.encode(), value.encode()) for name, value in headers.items() if value],
        "server": ("worker", 80),
    }
    answering = asyncio.create_task(app(scope, receive, send))
    try:
        await asyncio.shield(answering)
    except asyncio.CancelledError:
        # vLLM runs a handler in a task of its own, which only a disconnect stops.
        gone.set()
        if not status:
            await asyncio.wait([answering], timeout=_DISCONNECT_SECONDS)
        answering.cancel()
        await asyncio.gather(answering, return_exceptions=True)
        raise
    except Exception:
        # After it has answered with an error, the application raises that error again for a server's log.
        if status < 400:
            raise
    return status if "endpoint" in scope and status != 405 else None
