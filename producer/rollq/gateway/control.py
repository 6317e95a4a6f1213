"""The routes that change the fleet, in the words of vLLM, SkyRL and prime-rl. They act on the first queue."""

from typing import Annotated, Any, Literal

import msgspec
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response

from rollq.gateway.adapters import Adapters
from rollq.gateway.errors import VllmError
from rollq.gateway.handling import Handler
from rollq.gateway.queues import Served
from rollq.gateway.requests import checked, read_as
from rollq.gateway.transfers import Transfers, next_update
from rollq_schemas.control import PauseMode, WakeTag
from rollq_schemas.errors import RollqError

Mode = Literal["abort", "wait", "keep"]
Name = Annotated[str, msgspec.Meta(min_length=1, max_length=4096)]
Label = Annotated[str, msgspec.Meta(max_length=256)]

# No accepted job is thrown away: what vLLM would abort returns to the queue with its tokens.
_PAUSES: dict[Mode, PauseMode] = {"abort": "handback", "wait": "wait", "keep": "freeze"}


class _Fields(msgspec.Struct, forbid_unknown_fields=True):
    pass


class _Pause(_Fields):
    mode: Mode = "abort"
    clear_cache: bool = True
    wait_for_inflight_requests: bool = False


class _Sleep(_Fields):
    level: Literal[0, 1, 2] = 1
    mode: Mode = "abort"
    # SkyRL names what is to sleep. An engine sleeps as a whole, in vLLM too.
    tags: str = ""
    reset_connector: bool = True


class _Load(_Fields):
    lora_name: Name
    lora_path: Name | None = None
    load_inplace: bool = False
    in_memory: bool = False
    is_3d_lora_weight: bool = False


class _Unload(_Fields):
    lora_name: Name
    lora_int_id: int | None = None


class _Join(_Fields):
    init_info: dict[str, Any]


class _Start(_Fields):
    is_checkpoint_format: bool = True


class _Update(_Fields):
    update_info: dict[str, Any] | list[dict[str, Any]] | None = None
    weight_dir: Name | None = None


class _Finish(_Fields):
    weight_version: Label | None = None


class _Label(_Fields):
    new_version: Label


class _Rpc(_Fields):
    method: Name
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    timeout: Annotated[float, msgspec.Meta(gt=0)] | None = None


class ControlRoutes:
    def __init__(self, served: Served, timeout: float) -> None:
        self._served, self._client, self._timeout = served, served.client, timeout
        self._adapters, self._transfers = Adapters(served, timeout), Transfers(served, timeout)
        handlers: dict[str, Handler] = {
            "/pause": self._pause,
            "/resume": self._resume,
            "/sleep": self._sleep,
            "/wake_up": self._wake_up,
            **dict.fromkeys(("/reset_prefix_cache", "/reset_mm_cache", "/reset_encoder_cache"), self._reset_caches),
            **dict.fromkeys(("/start_profile", "/stop_profile"), self._profile),
            **dict.fromkeys(("/v1/load_lora_adapter", "/load_lora_adapter", "/skyrl/v1/load_lora_adapter"), self._load),
            "/v1/unload_lora_adapter": self._unload,
            "/init_weight_transfer_engine": self._join,
            "/shutdown_weight_transfer_engine": self._leave,
            "/start_weight_update": self._start_update,
            "/update_weights": self._update,
            "/finish_weight_update": self._finish_update,
            "/update_weight_version": self._relabel,
            "/collective_rpc": self._rpc,
        }
        self.handlers = {path: self._changing(handler) for path, handler in handlers.items()}

    def _changing(self, handler: Handler) -> Handler:
        async def handle(request: Request) -> Response:
            try:
                return await handler(request)
            except ValueError as error:
                raise error if isinstance(error, RollqError) else VllmError(400, str(error)) from None
            finally:
                self._served.forget()

        return handle

    async def _pause(self, request: Request) -> Response:
        asked = checked(dict(request.query_params), _Pause)
        mode = _PAUSES["wait" if asked.wait_for_inflight_requests else asked.mode]
        await self._served.remember(lambda _: {"keep_cache": mode == "freeze" and not asked.clear_cache})
        await self._client.pause(mode, clear_cache=asked.clear_cache, timeout=self._timeout)
        return JSONResponse({"status": "paused"})

    async def _resume(self, request: Request) -> Response:
        await self._client.resume(timeout=self._timeout)
        return JSONResponse({"status": "resumed"})

    async def _sleep(self, request: Request) -> Response:
        asked = checked(dict(request.query_params), _Sleep)
        if asked.level == 0:
            await self._client.pause(_PAUSES[asked.mode], timeout=self._timeout)
        else:
            mode: Any = "wait" if asked.mode == "wait" else "handback"
            await self._client.sleep(asked.level, mode=mode, timeout=self._timeout)
        return Response()

    async def _wake_up(self, request: Request) -> Response:
        tags = checked(request.query_params.getlist("tags"), list[Literal[WakeTag, "scheduling"]])
        memory = [tag for tag in tags if tag != "scheduling"]
        # A worker that wakes without weights is no error here, since a trainer may send them next.
        await self._client._wake(memory if tags else None, None, self._timeout, wait=True)
        # In vLLM, an engine that has all its memory back runs again, whatever had paused it.
        if not (await self._served.look(0)).status.asleep:
            await self._client.resume(timeout=self._timeout)
        return Response()

    async def _reset_caches(self, request: Request) -> Response:
        await self._client.reset_prefix_cache(timeout=self._timeout)
        return JSONResponse({"success": True})

    async def _profile(self, request: Request) -> Response:
        call = self._client.start_profile if request.url.path == "/start_profile" else self._client.stop_profile
        await call(timeout=self._timeout)
        return Response()

    async def _load(self, request: Request) -> Response:
        asked, is_vllms = await read_as(request, _Load), request.url.path == "/v1/load_lora_adapter"
        if asked.lora_path is None and not asked.in_memory:
            raise VllmError(400, "Both 'lora_name' and 'lora_path' must be provided.")
        if asked.lora_path is None or asked.in_memory or asked.is_3d_lora_weight:
            why = "an adapter is checked as peft saves it, so neither in_memory nor is_3d_lora_weight applies"
            raise VllmError(400, f"{why}; give just lora_name, and a lora_path that the workers can read")
        await self._adapters.load(asked.lora_name, asked.lora_path, replaces=asked.load_inplace or not is_vllms)
        if is_vllms:
            return PlainTextResponse(f"Success: LoRA adapter '{asked.lora_name}' added successfully.")
        return JSONResponse({"status": "ok", "lora_name": asked.lora_name})

    async def _unload(self, request: Request) -> Response:
        await self._adapters.unload(name := (await read_as(request, _Unload)).lora_name)
        return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")

    async def _join(self, request: Request) -> Response:
        await self._transfers.join((await read_as(request, _Join)).init_info)
        return JSONResponse({"message": "Weight transfer initialized"})

    async def _leave(self, request: Request) -> Response:
        await self._transfers.leave()
        return JSONResponse({"message": "Weight transfer shut down"})

    async def _start_update(self, request: Request) -> Response:
        if not (await read_as(request, _Start)).is_checkpoint_format:
            raise VllmError(
                400, "tensors in a kernel's own format cannot be checked; send them as a checkpoint has them"
            )
        await self._transfers.start()
        return JSONResponse({"message": "Weight update started"})

    async def _update(self, request: Request) -> Response:
        asked = await read_as(request, _Update)
        if (asked.update_info is None) == (asked.weight_dir is None):
            raise VllmError(400, "Missing 'update_info' in request body; give that, or else a 'weight_dir'")
        await (self._from_a_folder(asked.weight_dir) if asked.weight_dir else self._transfers.send(asked.update_info))
        return JSONResponse({"message": "Weights updated", "status": "ok"})

    async def _finish_update(self, request: Request) -> Response:
        await self._transfers.finish((await read_as(request, _Finish)).weight_version)
        return JSONResponse({"message": "Weight update finished"})

    async def _relabel(self, request: Request) -> Response:
        label = (await read_as(request, _Label)).new_version
        if (weights_id := (await self._served.look(0)).status.weights_id) is None:
            raise self._served.no_worker()
        await self._served.label(weights_id, label)
        return JSONResponse({"success": True, "new_version": label})

    async def _rpc(self, request: Request) -> Response:
        asked = await read_as(request, _Rpc)
        if asked.method == "reload_weights":
            if asked.args or asked.kwargs.keys() != {"weights_path"}:
                raise VllmError(400, 'reload_weights takes its folder as "kwargs": {"weights_path": ...}, and no more')
            await self._from_a_folder(checked(asked.kwargs["weights_path"], str))
            return JSONResponse({"results": [None]})
        timeout = asked.timeout or self._timeout
        by_worker = await self._client.collective_rpc(asked.method, asked.args, asked.kwargs, timeout=timeout)
        values = [value for _, ranks in sorted(by_worker.items()) for value in ranks]
        return JSONResponse(
            {"results": [one if one is None or isinstance(one, dict | list) else str(one) for one in values]}
        )

    async def _from_a_folder(self, folder: str) -> None:
        await self._client._publish(next_update(await self._served.look(0), folder), self._timeout, wait=True)
