"""The files of a checkpoint: which tensors they hold, and whether they have changed."""

import hashlib
import json
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

from rollq_schemas.text import describe, listing
from rollq_schemas.weights import INDEX, sizes_and_times
from rollq_schemas.weights.delta import Extent
from rollq_worker.engines.base import Refused

NO_FILES = hashlib.sha256().hexdigest()[:32]
"""The fingerprint of a folder that holds no checkpoint."""
_MAX_HEADER_BYTES = 100 * 1024 * 1024
_HASH_WHOLE_BELOW, _SAMPLE_BYTES = 64 * 1024 * 1024, 4096


class Tensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    start: int = 0
    end: int = 0


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise Refused(f"cannot read {path} ({describe(error)})") from error
    if not isinstance(content, dict):
        raise Refused(f"{path} does not hold a JSON object")
    return content


def shard_files(folder: Path) -> list[Path]:
    if not (folder / INDEX).exists():
        return sorted(folder.glob("*.safetensors"))
    names = sorted({Path(str(name)).name for name in read_json(folder / INDEX).get("weight_map", {}).values()})
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise Refused(f"{folder} lacks the shard {listing(missing)}; publish it only once it is fully written")
    return [folder / name for name in names]


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers reads. Some authors add a `consolidated` copy with other tensor names."""
    return [file for file in shard_files(folder) if not file.name.startswith("consolidated")] or shard_files(folder)


def read_header(file: Path) -> dict[str, Tensor]:
    """The tensors of a safetensors file, with their positions in it."""
    try:
        with file.open("rb") as stream:
            size = int.from_bytes(stream.read(8), "little")
            entries = json.loads(stream.read(min(size, _MAX_HEADER_BYTES)))
        entries.pop("__metadata__", None)
        tensors = {
            name: Tensor(entry["dtype"], tuple(entry["shape"]), *(8 + size + at for at in entry["data_offsets"]))
            for name, entry in entries.items()
        }
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise Refused(f"{file} is not a safetensors file ({describe(error)})") from error
    if file.stat().st_size != max((tensor.end for tensor in tensors.values()), default=8 + size):
        raise Refused(f"{file} is not as long as its header says; publish it only once it is fully written")
    return tensors


def read_tensors(folder: Path) -> list[tuple[str, Tensor]]:
    return [item for file in weight_files(folder) for item in read_header(file).items()]


def extents(folder: Path) -> dict[str, Extent]:
    return {
        name: Extent(file, tensor.start, tensor.end, (tensor.end - tensor.start) // max(1, math.prod(tensor.shape)))
        for file in shard_files(folder)
        for name, tensor in read_header(file).items()
    }


def fingerprint(folder: Path) -> str:
    """It hashes small files whole, and of a large shard the start, middle and end of every tensor."""
    digest = hashlib.sha256()
    for file in [*folder.glob("config.json"), *folder.glob("adapter_config.json"), *shard_files(folder)]:
        digest.update(os.fsencode(file.name))
        if file.stat().st_size < _HASH_WHOLE_BELOW:
            digest.update(file.read_bytes())
            continue
        with file.open("rb", buffering=0) as stream:
            for name, tensor in sorted(read_header(file).items()):
                digest.update(f"{name}{tensor}".encode())
                last = max(tensor.start, tensor.end - _SAMPLE_BYTES)
                for at in (tensor.start, (tensor.start + last) // 2, last):
                    digest.update(os.pread(stream.fileno(), _SAMPLE_BYTES, at))
    return digest.hexdigest()[:32]


def stamp_of(folder: Path) -> tuple[tuple[str, int, int], ...]:
    try:
        return sizes_and_times(folder)
    except OSError as error:
        raise Refused(f"cannot read {folder} ({describe(error)})") from error
