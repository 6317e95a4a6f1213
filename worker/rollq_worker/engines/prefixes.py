"""Names for the blocks of a sequence, as a prefix cache gives them."""

import numpy as np

from rollq_schemas.results import Tokens


def block_hashes(tokens: Tokens, block: int, parent: int) -> list[int]:
    """A hash for each whole block. It covers `parent` and all earlier blocks, so equal hashes mean equal prefixes."""
    data, step = tokens.astype(np.int32, copy=False).tobytes(), 4 * block
    return [parent := hash((parent, data[at : at + step])) for at in range(0, len(data) - step + 1, step)]
