"""vLLM's own NCCL weight transfer, both sides of it, with gloo in the place of NCCL. It is the backend `gloo`."""

import contextlib
import dataclasses
from datetime import timedelta
from typing import ClassVar
from unittest import mock

import torch
import torch.distributed as dist
from vllm.distributed.weight_transfer import nccl_common, nccl_engine
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory, WeightTransferTrainerFactory

FLAGS = ("--weight-transfer-config.backend", "gloo")


class Group:
    def __init__(self, host, port, rank, size, device):
        self.rank, self.device = rank, torch.device("cpu")
        self._store = dist.TCPStore(host, port, size, is_master=rank == 0, timeout=timedelta(seconds=120))
        self._group = dist.ProcessGroupGloo(self._store, rank, size, timedelta(seconds=120))

    def broadcast(self, tensor, src, stream):
        self._group.broadcast(tensor.detach(), src).wait()

    def destroy(self):
        self._group.shutdown()


@contextlib.contextmanager
def without_a_gpu():
    with (
        mock.patch.object(nccl_common, "stateless_init_process_group", Group),
        mock.patch.object(torch.accelerator, "current_device_index", lambda: 0),
        mock.patch.object(torch.cuda, "current_stream", lambda: None),
        mock.patch.object(torch.accelerator, "current_stream", lambda: None),
    ):
        yield


class Receiver(nccl_engine.NCCLWeightTransferEngine):
    init_transfer_engine = without_a_gpu()(nccl_engine.NCCLWeightTransferEngine.init_transfer_engine)
    receive_weights = without_a_gpu()(nccl_engine.NCCLWeightTransferEngine.receive_weights)


@dataclasses.dataclass
class InitInfo(nccl_engine.NCCLTrainerInitInfo):
    backend: ClassVar[str] = "gloo"


WeightTransferEngineFactory.register_engine("gloo", Receiver)
WeightTransferTrainerFactory.register_engine("gloo", nccl_engine.NCCLTrainerWeightTransferEngine)
