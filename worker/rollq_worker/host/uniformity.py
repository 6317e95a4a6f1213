"""The old names."""

# SEAM: host.uniformity -> host.model

from rollq_schemas.engine_config import EngineConfig
from rollq_schemas.queue.control import Control
from rollq_worker.engines.base import EngineInfo
from rollq_worker.host import model


def traits_of(info: EngineInfo) -> dict[str, str]:
    return model.engine_config(info).as_traits()


async def find_mismatch(control: Control, worker: str, mine: dict[str, str], recorded: dict[str, str]) -> str | None:
    config = EngineConfig.from_traits(mine)
    assert config is not None
    return await model.find_mismatch(control, worker, config, recorded)
