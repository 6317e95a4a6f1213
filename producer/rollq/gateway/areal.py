"""The routes that AReaL adds to vLLM's server, for its weight updates from disk.

AReaL deletes a checkpoint as soon as its update has returned, and a worker that starts later would find nothing. So the
gateway links the files into a hidden folder beside it, which takes no room, and keeps that until the next update.
"""

import hashlib
import logging
import os
import re
import shutil
from pathlib import Path
from typing import Literal

from starlette.requests import Request

from rollq.gateway import control
from rollq.gateway.queues import Gateway
from rollq.gateway.requests import Json, with_fields
from rollq.weights.publishing import await_loading, publish
from rollq_schemas.errors import ControlError
from rollq_schemas.jobs import new_id
from rollq_schemas.runtime.tasks import in_background
from rollq_schemas.text import describe, printable
from rollq_schemas.weights import UPDATE_FILES, matches, sizes_and_times

log = logging.getLogger("rollq")

BROADCAST_ROUTES = (
    *("/areal_init_weights_update_group", "/areal_set_update_weight_meta", "/areal_update_weights_xccl"),
    *("/areal_set_update_weight_meta_lora", "/areal_update_weights_lora_xccl"),
)
_KEPT = ".rollq-kept-"


async def pause(gateway: Gateway, request: Request) -> Json:
    await control.pause_fleet(gateway, "abort")
    return {"success": True, "message": "paused"}


async def resume(gateway: Gateway, request: Request) -> Json:
    await control.resume(gateway, request)
    return {"success": True, "message": "resumed"}


@with_fields()
async def update(
    gateway: Gateway,
    request: Request,
    *,
    model_path: control.Name,
    load_format: Literal["auto", "safetensors"] | None = None,
    abort_all_requests: bool = False,
) -> Json:
    """AReaL gives all tokens of an answer one version. So, as on its own server, running requests always end first."""
    if not (was_paused := (await gateway.first.look(0)).status.paused):
        await control.pause_fleet(gateway, "abort")
    try:
        folder = str(await in_background(_keep, Path(model_path)))
    except (OSError, ValueError) as error:
        risk = "a worker that starts after AReaL has deleted it takes no jobs until the next update"
        log.warning("the gateway cannot keep %s (%s), so %s", printable(model_path), describe(error), risk)
        folder = model_path
    try:
        await _load_once(gateway, folder)
    finally:
        if not was_paused:
            await control.resume(gateway, request)
    _, *earlier = (await gateway.first.look(0)).status.publications
    for source in {entry.source for entry in earlier if entry.source and _is_kept(entry.source)} - {folder}:
        await in_background(shutil.rmtree, source, True)
    return {"success": True, "message": "loaded"}


def _is_kept(folder: str) -> bool:
    return re.fullmatch(rf"{re.escape(_KEPT)}[0-9a-f]{{16}}", Path(folder).name) is not None


async def _load_once(gateway: Gateway, folder: str) -> None:
    """AReaL sends each update to every address that it has, all at once, and the fleet should load it only once."""
    served = gateway.first
    wanted = control.next_update(seen := await served.look(0), folder)
    # Any other folder may have been written anew since it was loaded.
    if (weights := seen.control.weights) is None or weights.source != folder or not _is_kept(folder):
        try:
            seen, weights = await publish(served.queue, wanted, will_wait=True)
        except ControlError:
            if (weights := (seen := await served.look(0)).control.weights) is None or weights.source != folder:
                raise
    await await_loading(served.queue, wanted, seen, weights, gateway.timeout)


def _keep(folder: Path) -> Path:
    """Every gateway comes to the same name for the same files, and the folder appears only once it is whole."""
    if not (folder.is_absolute() and (files := sizes_and_times(folder))):
        raise ValueError("it is no absolute path of a checkpoint")
    kept = folder.with_name(_KEPT + hashlib.sha256(ascii([folder.name, files]).encode()).hexdigest()[:16])
    (partial := folder.with_name(f"{kept.name}-{new_id()}")).mkdir()
    try:
        for file in (file for file in folder.iterdir() if matches(file.name, UPDATE_FILES)):
            try:
                os.link(file.resolve(), partial / file.name)
            except OSError:
                # Some file systems have no links, and Linux allows none to another user's file.
                shutil.copy2(file, partial)
        partial.rename(kept)
    except OSError:
        # Another gateway may have been first.
        if not kept.is_dir():
            raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return kept
