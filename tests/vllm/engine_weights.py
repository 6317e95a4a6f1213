"""A worker extension that shows what an engine holds."""

import contextlib
import hashlib
import itertools
import math
import re
import time
from collections import defaultdict
from unittest import mock

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from rollq_schemas.weights.transfer import Connection
from tests.vllm import gloo_transfer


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

    def seconds_of_a_sparse_update(self, share):
        """Through the function with which vLLM's `sparse_nccl` applies a patch. It spoils the weights."""
        from vllm.model_executor.model_loader import checkpoint_weight_patch as sparse

        patches = []
        for name, tensor in self._rollq_layout.tensors.items():
            at = torch.arange(0, math.prod(tensor.shape), round(1 / share))
            patches.append(sparse.CheckpointWeightPatch(name, tensor.shape, torch.bfloat16, at.bfloat16(), at))
        began = time.perf_counter()
        sparse.load_checkpoint_weight_patches(self.get_model(), patches, validate_unique_indices=False)
        return time.perf_counter() - began

    def weight_digests(self):
        return digests(self.get_model().named_parameters())

    def pretend_a_gpu(self, on):
        """When this is turned off, it returns how many broadcasts vLLM's NCCL engine has made."""
        if on:
            self._pretence = contextlib.ExitStack()
            self._broadcasts = self._pretence.enter_context(gloo_transfer.as_a_rank_with_a_gpu())
            return None
        self._pretence.close()
        return len(self._broadcasts)

    def transfer_peak(self, on):
        """Of the tensors that were received or made of those: the most bytes alive at once, and the largest."""
        from rollq_worker.engines.vllm.layout import Translation

        def counting(method):
            def tensors(*args):
                for name, tensor in method(*args):
                    sizes[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
                    alive = sum(size for storage, size in list(sizes.items()) if not storage.expired())
                    self._peak = [max(self._peak[0], alive), max(sizes.values())]
                    yield name, tensor

            return lambda *args: (method if getattr(args[0], "_dry_run", False) else tensors)(*args)

        if not on:
            self._counting.close()
            return self._peak
        sizes, self._peak, self._counting = {}, [0, 0], contextlib.ExitStack()
        for owner, name in ((Connection, "receive"), (Translation, "of")):
            self._counting.enter_context(mock.patch.object(owner, name, counting(getattr(owner, name))))
        return None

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
