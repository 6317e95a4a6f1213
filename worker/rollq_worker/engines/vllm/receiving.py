"""One rank's side of a direct transfer. vLLM's transfer engine receives the tensors, and `reload` loads them.

The transfer engine works on a thread, and each call only waits for it a moment. So the rank stays free to hear that a
peer has died or that a newer update has come, and can then abort the group without a restart.
"""

import base64
import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any

import msgspec
import torch
from vllm import envs
from vllm.config import set_current_vllm_config
from vllm.config.weight_transfer import WeightTransferConfig
from vllm.distributed.device_communicators.pynccl_wrapper import NCCLLibrary
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferEngine

from rollq_schemas.errors import RollqError
from rollq_schemas.runtime.tasks import on_a_thread
from rollq_schemas.text import describe
from rollq_schemas.weights.tensors import on_device
from rollq_schemas.weights.transfer import Bucket, Connection, Gpu, Seat
from rollq_worker.engines.base import Refused
from rollq_worker.engines.vllm.layout import Item, Layout
from rollq_worker.engines.vllm.reloading import Outcome, reload

_WAIT_SECONDS, _ABORT_SECONDS = 0.1, 6.0


class StepOutcome(Outcome, total=False):
    is_pending: bool
    can_retry: bool
    """Whether the error is the group's, and not this rank's."""
    answer: object


class TcpEngine(NCCLWeightTransferEngine):  # type: ignore[misc]
    """The same updates, where NCCL cannot join the trainer and this rank."""

    init_info_cls = Seat

    def init_transfer_engine(self, init_info: Seat) -> None:
        self.model_update_group = Connection(init_info)

    def receive_weights(self, info: Any) -> None:
        self.model.load_weights(self.model_update_group.receive(info.names, info.dtype_names, info.shapes))


WeightTransferEngineFactory.register_engine("rollq_tcp", TcpEngine)


class _StandIn(torch.nn.Module):  # type: ignore[misc]
    """The model as a transfer engine sees it. It lasts as long as the group, since vLLM keeps the names by model."""

    def __init__(self, device: Any) -> None:
        super().__init__()
        self._device = device
        self.take: Callable[[list[Item]], object] | None = None

    def load_weights(self, weights: Iterable[Item]) -> None:
        batch = list(weights)
        _synchronize(self._device)
        # An aborted collective ends as if it had succeeded.
        if (take := self.take) is None:
            raise Refused("the group was aborted")
        take(batch)


class Loading:
    """One reload. It asks for its tensors while a transfer pushes them over several calls, so it has a thread."""

    def __init__(self, worker: Any, layout: Layout) -> None:
        self._worker, self._layout, self._bytes = worker, layout, 0
        self._modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        self._batches: SimpleQueue[list[Item] | Refused | None] = SimpleQueue()
        self._taken: SimpleQueue[object] = SimpleQueue()
        self._reload: Future[Outcome] | None = None
        self._turn, self._has_ended = threading.Lock(), False

    def push(self, batch: list[Item]) -> None:
        """This empties the batch. After a refusal the rest is dropped, so that the trainer's broadcast can end."""
        with self._turn:
            if self._has_ended or not batch:
                return
            self._bytes += sum({id(tensor): tensor.nbytes for _, tensor in batch}.values())
            _synchronize(self._worker.device)
            if self._reload is None:
                self._reload = on_a_thread(self._load, *self._modes)
                self._reload.add_done_callback(self._taken.put)
            if not self._reload.done():
                self._batches.put(batch)
                self._taken.get()

    def check(self) -> None:
        if self._reload is not None and self._reload.done():
            raise Refused(self._reload.result()["error"])

    def end(self, failure: str | None) -> Outcome:
        with self._turn:
            self._has_ended = True
        self._batches.put(None if failure is None else Refused(failure))
        if self._reload is None:
            return {"error": failure or "the trainer sent no tensors"}
        return self._reload.result() | {"bytes": self._bytes}

    def _load(self, is_inference: bool, has_gradients: bool) -> Outcome:
        # Each of these settings holds for one thread.
        with on_device(self._worker.device), torch.inference_mode(is_inference), torch.set_grad_enabled(has_gradients):
            outcome = reload(self._worker, self._layout, self._tensors(), in_memory=True)
            _synchronize(self._worker.device)
        return outcome

    def _tensors(self) -> Iterator[Item]:
        while (batch := self._batches.get()) is not None:
            if isinstance(batch, Refused):
                raise batch
            batch.reverse()
            while batch:
                yield batch.pop()
            _synchronize(self._worker.device)
            self._taken.put(None)


class Receiver:
    """For a trainer behind a gateway, whose group lasts from round to round."""

    def __init__(self, worker: Any, layout: Layout) -> None:
        self._worker, self._layout = worker, layout
        self._engine: Any = None
        self._stand_in, self._loading = _StandIn(worker.device), Loading(worker, layout)
        self._step: Future[None] | None = None

    def follow(self, name: str, info: Any) -> StepOutcome:
        """Take a call of the trainer's. `wait` asks again about the last, and `load` follows a finished update."""
        calls = {"start": self._start, "join": self._join, "update": self._update, "leave": self._leave}
        try:
            answer = (calls | {"load": self._load, "wait": bool})[name](info)
        except Exception as error:
            return {"error": describe(error)}
        if self._step is not None and not wait([self._step], _WAIT_SECONDS).done:
            return {"error": None, "is_pending": True}
        if failure := self._step and self._step.exception():
            can_retry = isinstance(self, BucketReceiver) and not isinstance(failure, RollqError)
            return {"error": describe(failure), "can_retry": can_retry}
        return {"error": None, "answer": answer}

    def end(self, failure: str | None) -> Outcome:
        if self._step is not None and not self._step.done():
            self._leave()
        try:
            if failure is None and self._engine is not None:
                self._engine.drain_pending()
        except Exception as error:
            failure = describe(error)
        loading, self._loading, self._step = self._loading, Loading(self._worker, self._layout), None
        outcome = loading.end(failure)
        # This only frees the transfer engine's buffers, since the model that it knows has no layers.
        with contextlib.suppress(Exception), set_current_vllm_config(self._worker.vllm_config):
            self._engine.finish_weight_update()
        return outcome

    def _start(self, _: Any) -> object:
        if self._engine is None:
            raise Refused("its engine has restarted or left the group; call init_weight_transfer_engine again")
        push = self._loading.push
        # vLLM keeps a layer's tensors until the layer is complete, and the sender may reuse their memory before.
        self._stand_in.take = lambda batch: push([(name, tensor.clone()) for name, tensor in batch])
        with set_current_vllm_config(self._worker.vllm_config):
            return self._engine.start_weight_update()

    def _join(self, info: Any) -> None:
        if (config := self._worker.vllm_config.weight_transfer_config) is None:
            raise Refused("""start the workers with `-- --weight-transfer-config '{"backend": "nccl"}'`""")
        init_info, first_rank = info
        parallel = self._worker.vllm_config.parallel_config
        within = parallel.data_parallel_index * parallel.world_size + self._worker.rank % parallel.world_size
        self._rank = first_rank + within
        self._open(config, init_info)

    def _open(self, config: Any, init_info: dict[str, Any]) -> None:
        """Each group has a new transfer engine, because a thread may still hang in the last one."""
        self._leave()
        vllm_config, device = self._worker.vllm_config, self._worker.device
        self._stand_in = _StandIn(device)
        self._engine = WeightTransferEngineFactory.create_engine(config, vllm_config, device, self._stand_in)
        self._begin(self._engine.init_transfer_engine, self._engine.parse_init_info(init_info))

    def _update(self, info: Any) -> None:
        """A list has an entry for each rank of the whole group."""
        update_info = self._engine.parse_update_info(info[self._rank] if isinstance(info, list) else info)
        self._begin(self._engine.receive_weights, update_info)

    def _load(self, _: Any = None) -> None:
        self._loading.check()

    def _leave(self, _: Any = None) -> None:
        self._stand_in.take = self._step = None
        engine, self._engine = self._engine, None
        # In vLLM 0.30, an engine's own shutdown only forgets its communicator.
        if (group := getattr(engine, "model_update_group", None)) is not None:
            wait([on_a_thread(group.destroy)], _ABORT_SECONDS)
        elif engine is not None:
            engine.shutdown()

    def _begin(self, work: Callable[[Any], None], argument: object) -> None:
        def run() -> None:
            with on_device(self._worker.device):
                work(argument)

        self._step = on_a_thread(run)


class BucketReceiver(Receiver):
    """For `send_weights`, which may replace its group at any point.

    A broken collective can leave garbage in a bucket without an error. So a bucket is loaded only once the trainer has
    gone on to the next, which it does when all have received it.
    """

    def __init__(self, worker: Any, layout: Layout) -> None:
        super().__init__(worker, layout)
        self._index = 0
        self._newest: list[Item] = []
        self._confirmed: list[Item] = []

    def end(self, failure: str | None) -> Outcome:
        self._leave()
        if failure is None:
            self._confirmed += self._newest
            with contextlib.suppress(Refused):
                self._load()
        self._newest.clear()
        self._confirmed.clear()
        return super().end(failure)

    def _start(self, aliases: dict[str, str]) -> object:
        self._aliases = aliases
        return msgspec.to_builtins(_gpu(self._worker.device))

    def _join(self, info: Any) -> None:
        seat = msgspec.convert(info, Seat)
        if seat.backend == "tcp":
            self._open(WeightTransferConfig(backend="rollq_tcp"), msgspec.structs.asdict(seat))
        else:
            place = {"rank_offset": seat.rank_offset, "world_size": seat.world_size}
            unique_id = base64.b64encode(seat.secret).decode()
            self._open(WeightTransferConfig(backend="nccl"), place | {"nccl_unique_id_b64": unique_id})

    def _update(self, info: Any) -> None:
        bucket = msgspec.convert(info, Bucket)
        if bucket.index != self._index:
            self._confirmed += self._newest
        self._index, self._newest = bucket.index, []
        self._stand_in.take = self._newest.extend
        super()._update(bucket.update_info)

    def _load(self, _: Any = None) -> None:
        self._confirmed = [(label, tensor) for name, tensor in self._confirmed for label in self._names(name)]
        self._loading.push(self._confirmed)
        super()._load()

    def _names(self, sent: str) -> list[str]:
        name = sent.partition("[")[0]
        return [sent, *(alias + sent[len(name) :] for alias, first in self._aliases.items() if first == name)]


def _gpu(device: Any) -> Gpu | None:
    if device.type != "cuda":
        return None
    release = None
    with contextlib.suppress(Exception):
        release = None if envs.VLLM_DISABLE_PYNCCL else NCCLLibrary().ncclGetRawVersion()
    return Gpu(str(torch.cuda.get_device_properties(device).uuid), release)


def _synchronize(device: Any) -> None:
    """Threads may use different streams of a GPU, so each finishes its work before another goes on."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
