"""What tensors a checkpoint holds, and whether they are the ones that the model needs."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rollq_schemas.text import describe, listing
from rollq_worker.engines.base import Refused

_INDEX = "model.safetensors.index.json"
_MAX_HEADER_BYTES = 100 * 1024 * 1024
_FLOATS = {"F64", "F32", "F16", "BF16", "float64", "float32", "float16", "bfloat16"}
_LAYER = re.compile(r"\blayers\.(\d+)\.")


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
    return [item for file in shard_files(folder) for item in read_header(file).items()]


class Inventory:
    """Ticks off arriving tensors against those of the checkpoint that the engine started from."""

    def __init__(self, reference: Mapping[str, Tensor], *, tied: bool, layers: int) -> None:
        self._reference = reference
        self._tied = tied
        self._layers = layers
        self._seen: set[str] = set()

    def accept(self, name: str, dtype: str, shape: tuple[int, ...]) -> list[tuple[str, Any]]:
        """The model's tensors that this one holds, each with the index that cuts it out."""
        if name not in self._reference and self._is_unused(name):
            return []
        parts = self._parts(name, shape)
        for part, _, part_shape in parts:
            expected = self._reference.get(part)
            if expected is None:
                raise Refused(
                    f"the model has no tensor {part}; use the names of the checkpoint that the workers started from"
                )
            if part_shape != tuple(expected.shape):
                raise Refused(f"{part} has shape {list(part_shape)}, but the model's is {list(expected.shape)}")
            if (dtype in _FLOATS) != (expected.dtype in _FLOATS):
                raise Refused(f"{part} is {dtype}, but the model's is {expected.dtype}; quantise both alike")
            if part in self._seen:
                raise Refused(f"{part} comes twice; remove the files of the older checkpoint")
            self._seen.add(part)
        return [(part, index) for part, index, _ in parts]

    def check_complete(self) -> None:
        if missing := [name for name in self._reference if name not in self._seen and not self._is_unused(name)]:
            raise Refused(f"the weights lack the tensor {listing(missing, 5)}; an update must hold all of them")

    def check_all(self, tensors: Iterable[tuple[str, str, tuple[int, ...]]]) -> None:
        for name, dtype, shape in tensors:
            self.accept(name, dtype, shape)
        self.check_complete()

    def _is_unused(self, name: str) -> bool:
        """Tied heads, rotary tables and draft layers, which trainers may or may not save."""
        layer = _LAYER.search(name)
        return (
            (self._tied and name.endswith("lm_head.weight"))
            or name.endswith("rotary_emb.inv_freq")
            or name.startswith("mtp.")
            or (layer is not None and name.startswith("model.layers.") and int(layer[1]) >= self._layers)
        )

    def _parts(self, name: str, shape: tuple[int, ...]) -> list[tuple[str, Any, tuple[int, ...]]]:
        # In memory, transformers keeps all of a layer's experts in two tensors. On disk it splits them.
        stem, _, last = name.rpartition(".")
        if name in self._reference or len(shape) != 3 or last not in ("gate_up_proj", "down_proj"):
            return [(name, ..., shape)]
        count, rows, columns = shape
        if last == "down_proj":
            return [(f"{stem}.{at}.down_proj.weight", at, (rows, columns)) for at in range(count)]
        halves = {"gate_proj": slice(0, rows // 2), "up_proj": slice(rows // 2, rows)}
        return [
            (f"{stem}.{at}.{half}.weight", (at, cut), (cut.stop - cut.start, columns))
            for at in range(count)
            for half, cut in halves.items()
        ]
