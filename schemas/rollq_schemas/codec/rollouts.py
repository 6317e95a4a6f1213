# SEAM: rollq_schemas.codec.rollouts -> rollq_schemas.codec.results
from rollq_schemas.codec.results import (
    Size,
    StoredRollout,
    detached,
    equal_rows,
    pack_rollouts,
    packed,
    size_of,
    unpack_rollouts,
)

__all__ = ["Size", "StoredRollout", "detached", "equal_rows", "pack_rollouts", "packed", "size_of", "unpack_rollouts"]
