"""# SEAM: engines.joining.Tokenizer -> engines.base.Tokenizer."""

from collections.abc import Callable
from typing import NamedTuple


class Tokenizer(NamedTuple):
    """Special tokens count as text both ways, and none is added."""

    decode: Callable[[list[int]], str]
    encode: Callable[[str], list[int]]
