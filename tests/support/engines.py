"""Simulated engines that misbehave. A prompt's first token selects the fault."""

import asyncio

from msgspec.structs import replace

from rollq_worker.engines.base import EngineDead, HalfLoaded, Refused
from rollq_worker.engines.sim.engine import SimEngine

POISON = 666


def with_outcome(change):
    """An engine whose poisoned requests end in `change(rollout)`, which may raise."""

    class Engine(SimEngine):
        async def start(self, request):
            generation = await super().start(request)
            if request.prompt[0] == POISON:
                honest = generation.outcome

                async def outcome():
                    rollout = await honest()
                    return replace(rollout, **change(rollout))

                generation.outcome = outcome
            return generation

    return Engine


class Mortal(SimEngine):
    """Dies soon after a poisoned request enters it."""

    def die(self):
        self._stepper.cancel()
        for generation in [*self._running, *(item[2] for item in self._waiting)]:
            if not generation.result.done():
                generation.result.set_exception(EngineDead("poisoned"))
                generation.result.exception()

    async def start(self, request):
        if self.failure():
            raise EngineDead("poisoned")
        if request.prompt[0] == POISON:
            asyncio.get_running_loop().call_soon(self.die)
        return await super().start(request)


class Choosy(SimEngine):
    """Refuses weights by the marker files in their folder."""

    def check_weights(self, folder):
        if (folder / f"refuse-{self._settings.name}").exists() or (folder / "refuse-all").exists():
            raise Refused("this checkpoint does not fit")

    def check_adapter(self, folder):
        if self._settings.name == "unable":
            raise Refused("this adapter does not fit")

    async def load_weights(self, folder, publication):
        if (folder / "half").exists():
            self._adopt(12345)
            raise HalfLoaded("the disk went away")
        if (folder / "fatal").exists():
            raise EngineDead("out of memory")
        await super().load_weights(folder, publication)


def gated(method):
    """An engine whose `method` waits at `gate`, and sets `arrived` when it gets there."""

    class Engine(SimEngine):
        arrived, gate = asyncio.Event(), asyncio.Event()

    async def wait_then_call(self, *args, **kwargs):
        Engine.arrived.set()
        await Engine.gate.wait()
        return await getattr(SimEngine, method)(self, *args, **kwargs)

    setattr(Engine, method, wait_then_call)
    return Engine
