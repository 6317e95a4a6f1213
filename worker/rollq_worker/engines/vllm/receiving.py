"""One rank's side of vLLM's weight transfer."""

import contextlib
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

import torch

from rollq_schemas.runtime.tasks import on_a_thread
from rollq_schemas.text import describe
from rollq_schemas.weights.tensors import on_device
from rollq_worker.engines.base import Refused
from rollq_worker.engines.vllm.layout import Item, Layout
from rollq_worker.engines.vllm.reloading import Outcome, reload


class NativeUpdate(torch.nn.Module):  # type: ignore[misc]
    """The model as vLLM's transfer engine sees it. It passes the tensors that it is given on to `reload`.

    The transfer engine pushes tensors over several calls, while `reload` asks for them, so `reload` has a thread. One
    object serves every round, because a sender names its tensors once and vLLM keeps the names by model.
    """

    def __init__(self, worker: Any, layout: Layout) -> None:
        super().__init__()
        self._worker, self._layout, self._engine = worker, layout, worker.weight_transfer_engine
        self.is_under_way = False

    def begin(self) -> None:
        self.is_under_way, self._bytes = True, 0
        self._batches: SimpleQueue[list[Item] | Refused | None] = SimpleQueue()
        self._taken: SimpleQueue[object] = SimpleQueue()
        self._loading: Future[Outcome] | None = None
        self._engine.set_weight_update_target(self, self._worker.vllm_config.model_config)
        self._engine.start_weight_update()

    def take(self, update_info: dict[str, Any]) -> None:
        self._engine.receive_weights(self._engine.parse_update_info(update_info))
        if self._loading is not None and self._loading.done():
            raise Refused(self._loading.result()["error"])

    def end(self, failure: str | None) -> Outcome:
        self.is_under_way = False
        try:
            if failure is None:
                self._engine.drain_pending()
        except Exception as error:
            failure = describe(error)
        self._batches.put(None if failure is None else Refused(failure))
        if self._loading is None:
            outcome: Outcome = {"error": failure or "the trainer sent no tensors"}
        else:
            outcome = self._loading.result()
        # This only frees the transfer engine's buffers, since the model that it knows has no layers.
        with contextlib.suppress(Exception):
            self._engine.finish_weight_update()
        self._engine.reset_weight_update_target()
        return outcome | {"bytes": self._bytes}

    def load_weights(self, weights: Iterable[Item]) -> None:
        """After a refusal the rest is still received, or the trainer would hang in its broadcast."""
        batch = list(weights)
        self._bytes += sum(tensor.nbytes for _, tensor in batch)
        self._synchronize()
        if self._loading is None:
            self._loading = on_a_thread(self._load, torch.is_inference_mode_enabled(), torch.is_grad_enabled())
            self._loading.add_done_callback(self._taken.put)
        if not self._loading.done():
            self._batches.put(batch)
            self._taken.get()

    def _load(self, is_inference: bool, has_gradients: bool) -> Outcome:
        # Each of these settings holds for one thread.
        with on_device(self._worker.device), torch.inference_mode(is_inference), torch.set_grad_enabled(has_gradients):
            outcome = reload(self._worker, self._layout, self._tensors(), in_memory=True)
            self._synchronize()
        return outcome

    def _tensors(self) -> Iterator[Item]:
        while (batch := self._batches.get()) is not None:
            if isinstance(batch, Refused):
                raise batch
            # vLLM keeps a layer's tensors until the layer is complete, and the sender may reuse their memory before.
            yield from ((name, tensor.clone()) for name, tensor in batch)
            self._synchronize()
            self._taken.put(None)

    def _synchronize(self) -> None:
        """The two threads may use different streams of a GPU, so each finishes its work before the other goes on."""
        if self._worker.device.type != "cpu":
            torch.accelerator.synchronize(self._worker.device)
