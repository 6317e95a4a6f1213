"""Answers one-off commands: cache resets, profiling, health, allowed RPCs, and what a gateway asks."""

import asyncio
import contextlib
import re
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import msgspec

from rollq_schemas.control import Command, Reply
from rollq_schemas.jobs import INFORMATION_ROUTES, TOKENIZER_ROUTES
from rollq_schemas.queue import Queue
from rollq_schemas.text import describe
from rollq_worker.engines.base import Engine, Maintenance, Refused
from rollq_worker.settings import Settings

# A command can arrive twice if a reply from Redis was lost, so this many answers are kept for a repeat.
_REMEMBERED = 64


def _without_secrets(path: str, status: int, answer: str) -> str:
    if status == 200 and path == "/server_info":
        # vLLM copies the worker's environment there, and its filter lets some credentials of object stores pass.
        info = msgspec.json.decode(answer)
        info.get("system_env", {}).pop("env_vars", None)
        answer = msgspec.json.encode(info).decode()
    # The configuration holds the token that `--hf-token` gave, and agents may read it.
    return re.sub(r'(?<="hf_token":)"[^"]*"', '"***"', answer)


class Commands:
    def __init__(self, queue: Queue, worker: str, settings: Settings) -> None:
        self.waiting = asyncio.Event()
        self._control, self._worker = queue.control, worker
        self._allowed = {name.strip() for name in settings.allow_rpc.split(",")} - {""}
        self._timeout = settings.load_timeout
        self._replies: OrderedDict[str, Reply] = OrderedDict()

    async def run(self, engine: Engine, between_steps: asyncio.Lock, unhealthy: Callable[[], str | None]) -> None:
        while True:
            await self.waiting.wait()
            self.waiting.clear()
            while found := await self._control.next_command(self._worker):
                text, command = found
                if command.id not in self._replies:
                    # This reply stands if the command kills the engine, so that the next engine does not run it again.
                    self._replies[command.id] = Reply(error="the engine died while it ran this command")
                    async with contextlib.nullcontext() if command.name == "answer" else between_steps:
                        self._replies[command.id] = await self._answer(engine, command, unhealthy())
                await self._control.send_reply(self._worker, text, command.id, self._replies[command.id])
                if len(self._replies) > _REMEMBERED:
                    self._replies.popitem(last=False)

    async def _answer(self, engine: Engine, command: Command, unhealthy: str | None) -> Reply:
        if command.name == "health" and unhealthy:
            return Reply(error=unhealthy)
        try:
            async with asyncio.timeout(self._timeout):
                return Reply(await self._execute(engine, command))
        except Exception as error:
            return Reply(error=describe(error))

    async def _execute(self, engine: Engine, command: Command) -> Any:
        if command.name == "rpc" and command.method not in self._allowed:
            raise Refused(f"{command.method!r} is not allowed; start the worker with --allow-rpc and its name")
        if command.name == "answer":
            if command.method not in (*INFORMATION_ROUTES, *TOKENIZER_ROUTES):
                raise Refused(f"this worker does not answer {command.method} outside a job")
            status, text = await engine.answer_at_once(command.method, *command.args)
            return status, _without_secrets(command.method, status, text)
        if command.name == "join_trainer":
            return await engine.follow_trainer("join", command.kwargs[self._worker], is_native=True)
        if not isinstance(engine, Maintenance):
            # An engine without a cache has none to reset, and one without processes of its own has none to ping.
            if command.name in ("reset_prefix_cache", "health"):
                return None
            raise Refused("this worker's engine has no profiler and no methods to call; use vLLM")
        match command.name:
            case "reset_prefix_cache":
                await engine.reset_prefix_cache()
            case "start_profile" | "stop_profile":
                await engine.profile(running=command.name == "start_profile")
            case "health":
                await engine.ping()
            case "rpc":
                return await engine.rpc(command.method, command.args, command.kwargs)
        return None
