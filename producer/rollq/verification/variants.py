"""One model in memory that stands for many versions of its weights."""

from typing import Any

import torch

# This is a prime, so that the changed values fall on every row and column.
_STRIDE = 17


class Variants:
    """Variant 0 is the model as it came. Each other one halves a different 17th of every tensor's values.

    Halving is exact in floating point, so going from one variant to another needs no second copy of the weights.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self._present = 0

    def become(self, variant: int) -> Any:
        if variant != self._present:
            self._scale(self._present, 2.0)
            self._scale(variant, 0.5)
            self._present = variant
        return self.model

    def _scale(self, variant: int, factor: float) -> None:
        if variant == 0:
            return
        with torch.no_grad():
            for tensor in self.model.parameters():
                if tensor.is_floating_point() and tensor.element_size() > 1:
                    tensor.data = tensor.data.contiguous()
                    tensor.view(-1)[variant % _STRIDE :: _STRIDE] *= factor
