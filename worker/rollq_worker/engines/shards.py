"""What tensors the files of a checkpoint hold."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from rollq_schemas.text import describe, listing
from rollq_worker.engines.base import Refused

_INDEX = "model.safetensors.index.json"
_MAX_HEADER_BYTES = 100 * 1024 * 1024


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
    if not (folder / _INDEX).exists():
        return sorted(folder.glob("*.safetensors"))
    names = sorted({Path(str(name)).name for name in read_json(folder / _INDEX).get("weight_map", {}).values()})
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise Refused(f"{folder} lacks the shard {listing(missing)}; publish it only once it is fully written")
    return [folder / name for name in names]


def weight_files(folder: Path) -> list[Path]:
    """Some authors put a second copy beside the one that transformers reads, under names of their own."""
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
