"""The serializer of a queue's arq side: MessagePack, with jobs and results in their own formats."""

from typing import Any

import msgspec
import numpy as np

from rollq_schemas.codec.jobs import decode_job, encode_job
from rollq_schemas.codec.results import decode_result, encode_result
from rollq_schemas.errors import CorruptRecord, RollqError
from rollq_schemas.jobs import Job
from rollq_schemas.results import Result
from rollq_schemas.text import describe

_JOB, _RESULT, _ERROR = 1, 2, 3
# Pickle's first byte is also MessagePack's empty map, which arq never writes.
_PICKLE_START = b"\x80"


def serialize(data: dict[str, Any]) -> bytes:
    return msgspec.msgpack.encode(_wrap(data))


def deserialize(payload: bytes) -> dict[str, Any]:
    if payload.startswith(_PICKLE_START):
        raise CorruptRecord("rollq does not load pickles; give arq the serializer in rollq.integrations.arq")
    return msgspec.msgpack.decode(payload, type=dict[str, Any], ext_hook=_unwrap)


def _wrap(value: object) -> object:
    match value:
        case Job():
            return msgspec.msgpack.Ext(_JOB, encode_job(value).payload)
        case Result():
            return msgspec.msgpack.Ext(_RESULT, encode_result(value))
        case BaseException():
            return msgspec.msgpack.Ext(_ERROR, describe(value.__cause__ or value).encode())
        case np.ndarray() | np.generic():
            return value.tolist()
        case dict():
            return {key: _wrap(item) for key, item in value.items()}
        case list() | tuple():
            return [_wrap(item) for item in value]
    return value


def _unwrap(code: int, data: memoryview) -> object:
    if code == _JOB:
        return decode_job(bytes(data))
    if code == _RESULT:
        return decode_result(bytes(data))
    if code == _ERROR:
        return RollqError(bytes(data).decode(errors="replace"))
    raise CorruptRecord(f"an arq record holds the unknown extension type {code}")
