"""What both ends of a weight update know of a checkpoint's files: their names, their checksum and their header."""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

import xxhash

WEIGHT_FILES = ("*.safetensors", "*.safetensors.index.json", "config.json", "adapter_config.json")
# An adapter comes with its base model's configs under this prefix. As config.json, one would pass for a whole model.
BASE_PREFIX = "base_"
# These say what is computed with the weights. Workers compare them with their own, and no checksum covers them.
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model*", "tekken.json", "vocab.*", "merges.txt", "*.tiktoken")
CONFIG_FILES = (
    *("config.json", "params.json", "generation_config.json", "chat_template.*", "*processor_config.json"),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", *TOKENIZER_FILES),
    f"{BASE_PREFIX}*config.json",
)
UPDATE_FILES = (*WEIGHT_FILES, *CONFIG_FILES)
INDEX = "model.safetensors.index.json"
DELTA_SUFFIX = ".delta.safetensors"
# One connection to a store, or one hashing thread, is slower than the link or the disk.
FILES_AT_ONCE = 4
# A transfer may take any time, as long as a block arrives this often.
SILENCE_SECONDS = 60.0

# A block of this size is hashed while it is still in the processor's cache.
_CACHED_BYTES = 512 * 1024


class TensorEntry(NamedTuple):
    """A tensor in a safetensors header."""

    dtype: str
    shape: tuple[int, ...]
    size: int


def cores() -> int:
    """Those that this process may run on, which a scheduler can limit."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def kind_of(tensor: str) -> str:
    """A tensor's name within its layer. It is the same in every layer, and in a text model that stands alone."""
    *before, within = re.split(r"\.\d+\.", tensor, maxsplit=1)
    return re.sub(r"\b\d+\b", "N", within) if before else ".".join(tensor.split(".")[-2:])


def sizes_and_times(folder: Path) -> tuple[tuple[str, int, int], ...]:
    """Of the files that workers read, by name. They change whenever the checkpoint does."""
    found = [(file.name, file.stat()) for file in sorted(folder.iterdir()) if matches(file.name, WEIGHT_FILES)]
    return tuple((name, stat.st_size, stat.st_mtime_ns) for name, stat in found)


def header(entries: Mapping[str, TensorEntry], metadata: Mapping[str, str]) -> bytes:
    """The start of a safetensors file whose data follow in this order. The library itself cannot write to a stream."""
    fields: dict[str, object] = {"__metadata__": dict(metadata)}
    at = 0
    for name, entry in entries.items():
        fields[name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": (at, at := at + entry.size)}
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def new_hash(data: bytes | memoryview = b"") -> xxhash.xxh3_128:
    """It guards against damage, not against forgery, and it keeps up with memory."""
    return xxhash.xxh3_128(data)


def hash_file(path: Path, beat: Callable[[], object] = bool) -> str:
    digest, block = new_hash(), memoryview(bytearray(_CACHED_BYTES))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(block):
            digest.update(block[:count])
            beat()
    return digest.hexdigest()


def checksum(hashes: Iterable[tuple[str, str]]) -> str:
    """Of a checkpoint, from the name and the hash of each of its files. Only those that workers read count."""
    listed = sorted(item for item in hashes if matches(item[0], WEIGHT_FILES))
    return xxhash.xxh3_128_hexdigest(json.dumps(listed).encode())


def checksum_of(folder: Path, beat: Callable[[], object] = bool) -> str:
    files = [file for file in folder.iterdir() if matches(file.name, WEIGHT_FILES)]
    with ThreadPoolExecutor(FILES_AT_ONCE) as threads:
        return checksum(threads.map(lambda file: (file.name, hash_file(file, beat)), files))
