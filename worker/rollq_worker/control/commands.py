"""Answers one-off commands: cache resets, profiling, health and allowed RPCs."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from rollq_schemas.control import Command, Reply
from rollq_schemas.queue import fleet
from rollq_schemas.queue.connection import Connection
from rollq_schemas.text import describe
from rollq_worker.engines.base import Engine, Refused
from rollq_worker.settings import Settings

_REMEMBERED = 64


class Commands:
    def __init__(self, connection: Connection, worker: str, settings: Settings) -> None:
        self.waiting = asyncio.Event()
        self._connection = connection
        self._worker = worker
        self._allowed = {name.strip() for name in settings.allow_rpc.split(",")} - {""}
        self._timeout = settings.load_timeout
        self._replies: OrderedDict[str, Reply] = OrderedDict()

    async def run(self, engine: Engine, between_steps: asyncio.Lock, unfit: Callable[[], str | None]) -> None:
        while True:
            await self.waiting.wait()
            self.waiting.clear()
            while found := await fleet.next_command(self._connection, self._worker):
                text, command = found
                if command.id not in self._replies:
                    # If it kills the engine, the next engine must not run it again.
                    self._replies[command.id] = Reply(error="the engine died while it ran this command")
                    async with between_steps:
                        self._replies[command.id] = await self._answer(engine, command, unfit())
                await fleet.send_reply(self._connection, self._worker, text, command.id, self._replies[command.id])
                if len(self._replies) > _REMEMBERED:
                    self._replies.popitem(last=False)

    async def _answer(self, engine: Engine, command: Command, unfit: str | None) -> Reply:
        if command.name == "health" and unfit:
            return Reply(error=unfit)
        try:
            async with asyncio.timeout(self._timeout):
                return Reply(await self._execute(engine, command))
        except Exception as error:
            return Reply(error=describe(error))

    async def _execute(self, engine: Engine, command: Command) -> Any:
        match command.name:
            case "reset_prefix_cache":
                await engine.reset_prefix_cache()
            case "start_profile" | "stop_profile":
                await engine.profile(running=command.name == "start_profile")
            case "health":
                await engine.ping()
            case "rpc" if command.method in self._allowed:
                return await engine.rpc(command.method, command.args, command.kwargs)
            case "rpc":
                raise Refused(f"{command.method!r} is not allowed; start the worker with --allow-rpc and its name")
        return None
