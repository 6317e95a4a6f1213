"""Reading and changing the control record, and the commands that go with it."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from rollq_schemas.control import Command, Control, Model, Publication, Reply, parse_control
from rollq_schemas.errors import CorruptRecord
from rollq_schemas.queue.connection import Connection, as_dict
from rollq_schemas.queue.scripts import run
from rollq_schemas.results import ENDINGS
from rollq_schemas.status import QueueSettings, QueueStatus, TagCounts, WorkerStatus

_COUNTS = ("queued", "running", *ENDINGS, "tokens", "unread_bytes")


class Snapshot(NamedTuple):
    control: Control
    status: QueueStatus
    last_job: int
    fallbacks: list[Publication]
    """What the record reverts to if a pending publication is refused."""


def as_json(record: object) -> str:
    return msgspec.json.encode(record).decode()


async def read_control(connection: Connection) -> Control:
    return parse_control(as_dict(await connection.call("HGETALL", connection.keys("control"))))


async def snapshot(connection: Connection, *, tags: bool = False) -> Snapshot:
    fields, flat_counts, flat_settings, reports, tagged, parked, pending, groups = await run(
        connection, "status", {"tags": tags}
    )
    control, counts = parse_control(as_dict(fields)), as_dict(flat_counts)
    try:
        status = QueueStatus(
            queue=connection.keys.queue,
            **{name: int(counts.get(name, 0)) for name in _COUNTS},
            paused=None in control.pauses,
            asleep=None in control.sleeps,
            model=control.model.name if control.model else None,
            version=control.weights.version if control.weights else None,
            weights_id=control.weights.weights_id if control.weights else None,
            adapters={name: adapter.version for name, adapter in control.adapters.items()},
            paused_adapters=sorted(control.paused_adapters),
            tags={tag.decode(): TagCounts(total - busy, busy) for tag, total, busy in sorted(tagged)},
            workers=sorted((msgspec.json.decode(r, type=WorkerStatus) for r in reports), key=lambda w: w.id),
            settings=msgspec.convert(as_dict(flat_settings), QueueSettings, strict=False),
            held_back=parked > 0,
            groups=sorted(group.decode() for group in groups),
        )
        fallbacks = [msgspec.json.decode(record, type=Publication) for record in pending if record]
    except (msgspec.MsgspecError, ValueError) as error:
        raise CorruptRecord(f"the status of the queue does not decode: {error}") from error
    return Snapshot(control, status, int(counts.get("accepted", 0)), fallbacks)


async def change_control(
    connection: Connection,
    seen: Control,
    fields: Mapping[str, str],
    publish: tuple[str, Publication] | None = None,
) -> int | None:
    """The new epoch, or None if the record is no longer `seen`. An empty value removes its field."""
    args = {"epoch": seen.epoch, "fields": fields}
    if publish is not None:
        args |= {"slot": publish[0], "record": as_json(publish[1])}
    epoch: int = await run(connection, "control", args)
    return None if epoch < 0 else epoch


async def configure(connection: Connection, changes: Mapping[str, float]) -> None:
    await run(connection, "configure", {name: str(value) for name, value in changes.items()})


async def join(connection: Connection, model: Model, first: Publication, pin: str) -> None:
    args = {"model": as_json(model), "record": as_json(first), "weights_id": first.weights_id, "pin": pin}
    await run(connection, "join", args)


async def record_traits(connection: Connection, traits: Mapping[str, str], replaced: Mapping[str, str]) -> None:
    """Takes effect only if the queue has no traits yet, or still has `replaced`."""
    await run(connection, "traits", {"traits": as_json(traits), "replaced": as_json(replaced)})


async def pin_source(connection: Connection, weights_id: str, pin: str) -> str:
    winner: bytes = await run(connection, "pin", {"weights_id": weights_id, "pin": pin})
    return winner.decode(errors="replace")


async def send_command(connection: Connection, workers: Sequence[str], command: Command) -> None:
    await run(connection, "command", {"workers": workers, "command": as_json(command)})


async def next_command(connection: Connection, worker: str) -> tuple[str, Command] | None:
    """The oldest unanswered command, with the text that `send_reply` needs. Drops unreadable ones."""
    key = connection.keys("commands", worker)
    while (text := await connection.call("LINDEX", key, 0)) is not None:
        with contextlib.suppress(msgspec.MsgspecError, ValueError, RecursionError):
            return text.decode(), msgspec.json.decode(text, type=Command)
        await connection.call("LREM", key, 0, text)
    return None


async def send_reply(connection: Connection, worker: str, text: str, id: str, reply: Reply) -> None:
    encoded = msgspec.json.encode(reply, enc_hook=repr).decode()
    await run(connection, "reply", {"worker": worker, "command": text, "id": id, "reply": encoded})


async def read_replies(connection: Connection, id: str) -> dict[str, Reply]:
    replies = as_dict(await connection.call("HGETALL", connection.keys("replies", id)))
    return {worker: msgspec.json.decode(text, type=Reply) for worker, text in replies.items()}


async def drop_command(connection: Connection, workers: Sequence[str], command: Command) -> None:
    """Remove the replies, and the command itself where it has not been taken up."""
    keys, text = connection.keys, as_json(command)
    unsent = [("LREM", keys("commands", worker), 0, text) for worker in workers]
    await connection.call_all([*unsent, ("UNLINK", keys("replies", command.id))])
