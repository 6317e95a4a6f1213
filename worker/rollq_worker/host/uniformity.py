"""Keeps a fleet uniform: a worker takes jobs only while its settings are those that the queue records."""

from rollq_schemas.limits import FORMAT
from rollq_schemas.queue.control import Control
from rollq_schemas.weights.files import UNROUNDED_TRAIT
from rollq_worker.engines.base import EngineInfo


def traits_of(info: EngineInfo) -> dict[str, str]:
    routing = info.routing
    return {
        "the context (--max-model-len)": str(info.context),
        "the vocabulary": str(info.vocab_size),
        "expert capture": f"{routing.layers}x{routing.top_k}x{routing.experts}" if routing else "off",
        "--return-sampling-mask": "on" if info.sampling_masks else "off",
        "full precision": "on" if info.full_precision else "off",
        "the record format": str(FORMAT),
        **info.settings,
    }


def _differences(mine: dict[str, str], recorded: dict[str, str]) -> list[str]:
    # A trait that only one side knows comes from another release of rollq, and is no disagreement.
    return [
        f"{name} is {value} here and {recorded[name]} on the queue"
        for name, value in mine.items()
        if recorded.get(name, value) != value and name != UNROUNDED_TRAIT
    ]


async def find_mismatch(control: Control, worker: str, mine: dict[str, str], recorded: dict[str, str]) -> str | None:
    """How this worker differs from the queue. The first worker's traits stand until more workers agree on others."""
    if mine.keys() - recorded.keys() and not _differences(mine, recorded):
        # The queue is new, or an earlier release of rollq recorded fewer traits.
        await control.record_traits(recorded | mine, recorded)
        recorded = (await control.read()).traits
    if _differences(mine, recorded):
        workers = (await control.snapshot()).status.workers
        others = [other.traits for other in workers if other.id != worker and other.traits]
        like_mine = 1 + sum(not _differences(mine, traits) for traits in others)
        if like_mine > max(1, sum(not _differences(traits, recorded) for traits in others)):
            await control.record_traits(mine, recorded)
            recorded = (await control.read()).traits
    if not (differences := _differences(mine, recorded)):
        return None
    return (
        f"{'; '.join(differences)}. Start it with the others' flags or, to make its settings the queue's, run "
        f"`{control.forget_traits_command}` in its Redis"
    )
