"""A large record as the buffers that make it up, so that it is written without ever being copied whole."""

from collections.abc import Iterator


class Parts:
    def __init__(self, buffers: list[bytes | memoryview]) -> None:
        self.buffers = buffers
        self._size = sum(map(len, buffers))

    def __len__(self) -> int:
        return self._size

    def __bytes__(self) -> bytes:
        return b"".join(self.buffers)


Payload = bytes | Parts
Buffer = bytes | memoryview


def chunks(payload: Payload, size: int) -> Iterator[bytes]:
    """The payload in pieces of `size` bytes. The last may be shorter."""
    pieces: list[memoryview] = []
    room = size
    for buffer in payload.buffers if isinstance(payload, Parts) else [payload]:
        rest = memoryview(buffer)
        while len(rest) >= room:
            yield b"".join([*pieces, rest[:room]])
            pieces, rest, room = [], rest[room:], size
        pieces.append(rest)
        room -= len(rest)
    if room < size:
        yield b"".join(pieces)
