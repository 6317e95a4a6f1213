"""verl's separate_async mode insists on a checkpoint engine, and its own all need GPUs. Any use of this one fails."""

from verl.checkpoint_engine.base import CheckpointEngineRegistry


@CheckpointEngineRegistry.register("idle")
class Idle:
    def __init__(self, **_):
        pass
