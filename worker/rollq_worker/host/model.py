"""Getting a worker's model, starting an engine on it, and the rules for joining a queue.

A rollout must not depend on which worker made it. So a worker exits if the queue has a live worker of another release,
or another model or logprob mode. If only its engine config differs from the queue's, it stays and takes no jobs,
because the queue may yet take that config: the first worker's stands until more workers agree on another.
"""

import hashlib
import os
from pathlib import Path

from msgspec.structs import replace

from rollq_schemas.control import ControlRecord, Model, WeightVersion
from rollq_schemas.engine_config import EXPERT_CAPTURE, EngineConfig
from rollq_schemas.limits import FORMAT
from rollq_schemas.queue import Queue
from rollq_schemas.queue.control import Control
from rollq_schemas.runtime.tasks import in_background
from rollq_schemas.status import RELEASE
from rollq_schemas.text import listing, redact
from rollq_worker.control import sources, staging
from rollq_worker.control.cache import Entry, WeightCache
from rollq_worker.control.sources import LocalCopy
from rollq_worker.engines.base import Engine, EngineInfo, Refused
from rollq_worker.engines.sim.engine import SimEngine, model_name
from rollq_worker.settings import Settings, StartupError


class StartingModel:
    def __init__(self, name: str, source: str | None, local: LocalCopy, entry: Entry | None = None) -> None:
        """Holding the `entry` of a downloaded model keeps it in the node's cache."""
        self.name, self._entry = name, entry
        self.local = local
        weights_id = local.fingerprint[:16]
        self.weights = WeightVersion(version=0, weights_id=weights_id, lineage=weights_id, source=source)
        self._queue_model: Model | None = None

    def check_may_join(self, control: ControlRecord, queue: str, logprobs_mode: str | None = None) -> None:
        """A worker may start from the queue's first model, or from its present weights."""
        model = control.model
        if model is None or model == self._queue_model:
            return
        present = control.fingerprints.get(control.weights.weights_id, "") if control.weights else ""
        if self.local.fingerprint not in (model.fingerprint, present.partition("@")[0]):
            raise StartupError(
                f"the queue {queue!r} serves {model.name} (fingerprint {model.fingerprint[:12]}), and this worker "
                f"has {self.name} ({self.local.fingerprint[:12]}); start it with that model, or on another --queue"
            )
        if logprobs_mode is None:
            return
        if logprobs_mode != model.logprobs_mode:
            raise StartupError(
                f"the queue {queue!r} returns {model.logprobs_mode}, and this worker {logprobs_mode}; "
                "give it the same --logprobs-mode, or another --queue"
            )
        self._queue_model = model

    async def join(self, queue: Queue, logprobs_mode: str) -> None:
        model = Model(self.name, self.local.fingerprint, logprobs_mode)
        await queue.control.join(model, self.weights, self.local.identity)


async def fetch_model(settings: Settings, scratch: Path, cache: WeightCache) -> StartingModel:
    if settings.engine == "sim":
        name, empty = model_name(settings), scratch / "simulated"
        empty.mkdir()
        fingerprint = hashlib.sha256(name.encode()).hexdigest()[:32]
        return StartingModel(name, None, sources.inspect(empty)._replace(identity=fingerprint))
    if not settings.model:
        raise StartupError("no model was given; pass --model or set ROLLQ_MODEL")
    from rollq_worker.engines.vllm.flags import parse_flags

    try:
        # A mistyped path is reported before vLLM's long import, and a mistyped flag before the download.
        if "://" not in settings.model and sources.needs_download(settings.model):
            sources.hub_id(settings.model)
        flags = await in_background(parse_flags, settings)
        source = f"{settings.model}@{flags.revision}" if flags.revision else settings.model
        files = (*sources.MODEL_FILES, "*.py") if flags.trust_remote_code else sources.MODEL_FILES
        if isinstance(flags.hf_token, str):
            # The Hub's client reads it there, for updates and adapters too.
            os.environ["HF_TOKEN"] = flags.hf_token
        entry = await staging.starting_model(cache, source, files) if "://" in source else None
        local = await in_background(sources.fetch, str(entry.folder) if entry else source, None, files)
    except Refused as error:
        raise StartupError(f"cannot get the model: {error}") from error
    if not any(local.folder.glob("*.safetensors")):
        raise StartupError(f"{local.folder} has no safetensors files; save the model with save_pretrained")
    on_disk = local.folder == Path(source).expanduser().absolute()
    return StartingModel(redact(settings.model), str(local.folder.resolve()) if on_disk else source, local, entry)


async def start_engine(settings: Settings, model: StartingModel) -> Engine:
    if settings.engine == "sim":
        return SimEngine(settings)
    from rollq_worker.engines.vllm import launch

    model.local.check_unchanged()
    engine = await launch.start(settings, model.name, model.local.folder)
    try:
        model.local.check_unchanged()
    except Refused:
        await engine.close()
        raise
    return engine


async def check_release(control: Control) -> None:
    """Call this before the worker's first heartbeat."""
    status = (await control.snapshot()).status
    if others := [worker.id for worker in status.workers if worker.release != RELEASE]:
        raise StartupError(
            f"the queue {status.queue!r} has live workers of another release of rollq ({listing(others, 3)}); stop "
            "them, wait until `rollq status` no longer lists them, and start this worker again. The jobs stay in the "
            "queue. To run both releases, give this worker another --queue"
        )


def engine_config(info: EngineInfo, settings: Settings) -> EngineConfig:
    """The labels are stored in Redis, so they must stay as they are."""
    routing = info.routing
    return EngineConfig(
        context=info.context,
        sampling_masks=info.sampling_masks,
        dtype=info.dtype,
        quantization=info.quantization,
        kv_cache_dtype=info.kv_cache_dtype,
        unrounded=info.unrounded,
        adapters=redact(settings.adapter_folder) or None,
        flags={
            "the vocabulary": str(info.vocab_size),
            EXPERT_CAPTURE: f"{routing.layers}x{routing.top_k}x{routing.experts}" if routing else "off",
            "full precision": "on" if info.full_precision else "off",
            "the record format": str(FORMAT),
            **info.settings,
        },
    )


async def find_mismatch(control: Control, worker: str, mine: EngineConfig, recorded: dict[str, str]) -> str | None:
    """How this worker's engine config differs from the queue's, whose stored form is `recorded`."""
    traits = mine.as_traits()
    if mine.differences(recorded):
        workers = (await control.snapshot()).status.workers
        others = [config for other in workers if other.id != worker and (config := other.engine_config)]
        like_mine = 1 + sum(not other.differences(traits) for other in others)
        like_the_queue = sum(not other.differences(recorded) for other in others)
        # A folder of adapters takes nothing from a queue that had none, so the queue's only worker may bring one.
        adds_adapters = not (like_the_queue or replace(mine, adapters=None).differences(recorded))
        wanted = traits if adds_adapters or like_mine > max(1, like_the_queue) else recorded
    else:
        # The first worker that has a setting records it, and keeps those that only others have.
        wanted = traits | recorded
    if wanted != recorded:
        await control.record_traits(wanted, recorded)
        recorded = (await control.read()).traits
    if not (differences := mine.differences(recorded)):
        return None
    return (
        f"{'; '.join(differences)}. Start it with the others' flags or, to make its settings the queue's, run "
        f"`{control.forget_traits_command}` in its Redis"
    )
