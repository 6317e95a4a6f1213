"""A trainer with the sender of whichever vLLM it imports. It sends the tensors of each file that its input names."""

import contextlib
import sys

import torch
from safetensors.torch import load_file
from vllm.distributed.weight_transfer.base import ModuleSource
from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient
from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory

from tests.vllm import gloo_transfer


class Tensors(torch.nn.Module):
    def named_parameters(self, *args, **kwargs):
        return iter(self.tensors.items())


if __name__ == "__main__":
    url, port = sys.argv[1:]
    model, sender = Tensors(), None
    with gloo_transfer.without_a_gpu():
        for line in sys.stdin:
            model.tensors = load_file(line.strip())
            info = gloo_transfer.InitInfo("127.0.0.1", int(port), 2, packed=False, rank=0)
            with contextlib.redirect_stdout(sys.stderr):
                options = {"client": HTTPVLLMWeightSyncClient(url), "source": ModuleSource(model)}
                sender = sender or WeightTransferTrainerFactory.trainer_init(info, **options)
                sender.send_weights()
            print("sent", flush=True)
