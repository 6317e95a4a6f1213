"""vLLM's own NCCL weight transfer, both sides of it, with gloo in the place of NCCL. It is the backend `gloo`."""

import contextlib
import ctypes
import dataclasses
import os
from datetime import timedelta
from types import SimpleNamespace
from typing import ClassVar
from unittest import mock

import torch
import torch.distributed as dist
from vllm.distributed.weight_transfer import nccl_common, nccl_engine
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory, WeightTransferTrainerFactory

from rollq_schemas.weights.transfer import Gpu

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


class UniqueIdGroup(Group):
    """Its unique id is the path of a file."""

    def __init__(self, unique_id, rank, size):
        self._store = dist.FileStore(unique_id.rstrip(bytes(1)).decode())
        self._group = dist.ProcessGroupGloo(self._store, rank, size, timedelta(seconds=120))

    def all_reduce(self, tensor):
        self._group.allreduce([tensor]).wait()


@contextlib.contextmanager
def as_a_rank_with_a_gpu():
    """`send_weights` then reaches this rank through vLLM's own backend `nccl`. It gives a list of the broadcasts."""
    broadcasts = []

    def join(unique_id, rank, size, device):
        def broadcast(tensor, src, stream):
            broadcasts.append(tensor.shape)
            group.broadcast(tensor.view(-1).view(torch.uint8), src, stream)

        (group := UniqueIdGroup(unique_id, rank, size)).all_reduce(torch.zeros(1))
        return SimpleNamespace(broadcast=broadcast, destroy=group.destroy)

    gpu = mock.patch("rollq_worker.engines.vllm.receiving._gpu", lambda _: Gpu(str(os.getpid()), 1))
    with without_a_gpu(), gpu, mock.patch.object(nccl_common, "uid_init_process_group", join):
        yield broadcasts


@contextlib.contextmanager
def as_a_trainer_with_a_gpu(folder):
    """The functions of NCCL's library, with their C arguments, on gloo. It gives the groups that were made."""
    groups = []

    def at(pointer, size):
        return torch.frombuffer((ctypes.c_byte * size).from_address(pointer.value), dtype=torch.uint8)

    def nccl(function, *arguments):
        match function, *arguments:
            case "ncclGetUniqueId", id:
                ctypes.memmove(id, path := bytes(folder / os.urandom(4).hex()), len(path))
            case "ncclCommInitRank", communicator, size, id, rank:
                groups.append(UniqueIdGroup(bytes(id), rank, size))
                communicator._obj.value = len(groups)
            case "ncclAllReduce", data, _, count, 7, 0, communicator, _:
                groups[communicator.value - 1].all_reduce(at(data, 4 * count.value).view(torch.float32))
            case "ncclBroadcast", data, _, count, 1, root, communicator, _:
                groups[communicator.value - 1].broadcast(at(data, count.value), root, None)
            case "ncclCommAbort", communicator:
                groups[communicator.value - 1].destroy()
            case _:
                raise AssertionError(function)

    with (
        mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"),
        mock.patch.multiple("rollq.weights.groups", _nccl=nccl, own_gpu=lambda _: Gpu("trainer", 1)),
        mock.patch.object(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=0, synchronize=bool)),
    ):
        yield groups


class Receiver(nccl_engine.NCCLWeightTransferEngine):
    init_transfer_engine = without_a_gpu()(nccl_engine.NCCLWeightTransferEngine.init_transfer_engine)
    receive_weights = without_a_gpu()(nccl_engine.NCCLWeightTransferEngine.receive_weights)


@dataclasses.dataclass
class InitInfo(nccl_engine.NCCLTrainerInitInfo):
    backend: ClassVar[str] = "gloo"


WeightTransferEngineFactory.register_engine("gloo", Receiver)
WeightTransferTrainerFactory.register_engine("gloo", nccl_engine.NCCLTrainerWeightTransferEngine)
