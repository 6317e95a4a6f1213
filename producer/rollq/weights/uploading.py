"""Writing a file to S3 in parts that travel side by side.

One connection is far slower than a trainer's link. s3fs sends parts side by side only from a local file, or from bytes
that hold all of it, and a checkpoint in a trainer's memory is neither.
"""

import contextlib
import itertools
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

from rollq_schemas.blobs import BLOCK_BYTES, write_blocks
from rollq_schemas.runtime.tasks import Pulse
from rollq_schemas.weights import SILENCE_SECONDS, new_hash

# So many parts of a file are on their way, and in memory, at once.
_PARTS_AT_ONCE = 8
# Only a part that arrives within this time adds a connection. On a slow link, many parts would all seem to stand still.
_QUICK_SECONDS = SILENCE_SECONDS / 10


def upload(system: Any, path: str, blocks: Iterable[bytes | memoryview], pulse: Pulse) -> str:
    """Write a file to any store, and return its hash."""
    if not hasattr(system, "call_s3"):
        return write_blocks(system, path, blocks, new_hash(), pulse)
    parts, digest = _parts(blocks), new_hash()
    if len(first := next(parts)) < BLOCK_BYTES:
        return write_blocks(system, path, [first], digest, pulse)
    file = dict(zip(("Bucket", "Key"), system.split_path(path), strict=False))
    file["UploadId"] = system.call_s3("create_multipart_upload", **file)["UploadId"]
    receipts, sending, room = [], set[Future[float]](), 1

    def send(number: int, part: bytes) -> float:
        began = time.monotonic()
        reply = system.call_s3("upload_part", PartNumber=number, Body=part, **file)
        receipts.append({"PartNumber": number, "ETag": reply["ETag"]})
        pulse.beat()
        return time.monotonic() - began

    try:
        with ThreadPoolExecutor(_PARTS_AT_ONCE) as threads:
            for number, part in enumerate(filter(None, itertools.chain([first], parts)), 1):
                if len(sending) >= room:
                    sent, sending = wait(sending, return_when=FIRST_COMPLETED)
                    room = min(room + sum(one.result() < _QUICK_SECONDS for one in sent), _PARTS_AT_ONCE)
                sending.add(threads.submit(send, number, part))
                digest.update(part)
            for one in sending:
                one.result()
        receipts.sort(key=lambda receipt: receipt["PartNumber"])
        system.call_s3("complete_multipart_upload", MultipartUpload={"Parts": receipts}, **file)
    except BaseException:
        # A store keeps the parts of an unfinished file, and charges for them.
        with contextlib.suppress(Exception):
            system.call_s3("abort_multipart_upload", **file)
        raise
    finally:
        system.invalidate_cache(path)
    return digest.hexdigest()


def _parts(blocks: Iterable[bytes | memoryview]) -> Iterator[bytes]:
    """Some stores want all parts but the last to have the same size. The last may be empty."""
    held, room = list[memoryview](), BLOCK_BYTES
    for block in (memoryview(block) for block in blocks):
        while len(block) >= room:
            yield b"".join([*held, block[:room]])
            held, block, room = [], block[room:], BLOCK_BYTES
        held.append(block)
        room -= len(block)
    yield b"".join(held)
