"""A worker extension that shows what an engine holds."""

import hashlib
import itertools
import re
import time
from collections import defaultdict

import torch

from tests.vllm import gloo_transfer  # noqa: F401 (it registers its backend)


def digests(named_tensors):
    """For each block of each layer, a hash of its values' bits. vLLM fuses and repacks, so order is left out."""
    blocks = defaultdict(list)
    for name, tensor in named_tensors:
        block = re.match(r"model\.layers\.\d+\.\w+|model\.\w+|lm_head", name)[0]
        blocks[block].append(tensor.detach().float().reshape(-1).view(torch.int32))
    return {name: hashlib.sha256(torch.cat(bits).sort().values.numpy()).hexdigest() for name, bits in blocks.items()}


def exact_digests(model):
    """For each tensor as the engine holds it, a hash of its bits in their order."""
    tensors = {name: tensor for name, tensor in model.state_dict().items() if torch.is_tensor(tensor)}
    return {
        name: hashlib.sha256(tensor.contiguous().reshape(-1).view(torch.uint8).numpy()).hexdigest()
        for name, tensor in tensors.items()
    }


class Extension:
    def exact_digests(self):
        return exact_digests(self.get_model())

    def weight_digests(self):
        return digests(self.get_model().named_parameters())

    def computed_tokens(self):
        """All tokens that have passed through the model since the first call of this method or the next."""
        return sum(tokens for tokens, _, _ in self._steps())

    def longest_standstill(self, since):
        steps = [step for step in self._steps() if step[1] >= since]
        return max((began - ended for (_, _, ended), (_, began, _) in itertools.pairwise(steps)), default=0)

    def _steps(self):
        if not hasattr(self, "_timed_steps"):
            self._timed_steps, execute = [], self.model_runner.execute_model

            def timed(scheduled, *args, **kwargs):
                began, output = time.time(), execute(scheduled, *args, **kwargs)
                self._timed_steps.append((scheduled.total_num_scheduled_tokens, began, time.time()))
                return output

            self.model_runner.execute_model = timed
        return self._timed_steps
