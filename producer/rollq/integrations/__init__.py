"""Thin, optional adapters to other programs, each in its own module. The helpers here are not public."""

import asyncio
import hashlib
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollq.client import Client
from rollq_schemas.errors import InvalidJob
from rollq_schemas.jobs import Job, Sampling
from rollq_schemas.results import Experts, Result


def sampling_from(params: Mapping[str, Any]) -> Sampling:
    """From the keyword arguments of vLLM's `SamplingParams`, where None means the default."""
    given = {name: value for name, value in params.items() if value is not None}
    if given.pop("n", 1) != 1:
        raise InvalidJob("this interface returns one sample for each prompt; repeat the prompt instead of setting n")
    if unknown := sorted(given.keys() - set(Sampling.__struct_fields__)):
        raise InvalidJob(f"rollq's Sampling has no {', '.join(unknown)}; remove that from the trainer's settings")
    if "thinking_token_budget" in given:
        raise InvalidJob("this interface cannot keep the tokens that a thinking budget forces out of the loss")
    return Sampling(**given)


def session_name(key: Hashable) -> str:
    """A trainer's keys may be of any type and length."""
    return hashlib.sha256(str(key).encode()).hexdigest()[:32]


def for_torch(experts: Experts) -> NDArray[Any]:
    """A writable copy, in a type that torch computes with."""
    return experts.astype(np.uint8 if experts.dtype == np.uint8 else np.int16)


class PortableClient:
    """Connects at first use on each event loop, because Ray pickles an adapter and sends it to other processes."""

    def __init__(self, url: str | None, queue: str | None, timeout: float, outage_timeout: float = 300) -> None:
        self._url, self._queue, self.timeout, self._outage_timeout = url, queue, timeout, outage_timeout
        self._clients: dict[asyncio.AbstractEventLoop, Client] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return PortableClient, (self._url, self._queue, self.timeout, self._outage_timeout)

    @property
    def here(self) -> Client:
        loop = asyncio.get_running_loop()
        if loop not in self._clients:
            self._clients = {other: client for other, client in self._clients.items() if not other.is_closed()}
            self._clients[loop] = Client(self._url, self._queue, outage_timeout=self._outage_timeout)
        return self._clients[loop]

    async def run(self, jobs: list[Job]) -> list[Result]:
        return await self.here._run_or_cancel(jobs, self.timeout)

    async def close(self) -> None:
        if client := self._clients.pop(asyncio.get_running_loop(), None):
            await client.close()
