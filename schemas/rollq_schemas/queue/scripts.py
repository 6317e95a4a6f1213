"""Assembling and running the Lua scripts.

A script gets its arguments as one JSON object (`args`) and its payloads as further ARGV entries. It can call any
function of lua/lib. Redis serves nobody else while a script runs, so a call handles a bounded batch, and a large
payload does not pass through Lua: it is staged with a plain SET, and the script only renames the key.
"""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from importlib.resources import files
from typing import Any, TypeVar

import msgspec
from redis.exceptions import NoScriptError

from rollq_schemas.codec.envelope import Payload
from rollq_schemas.limits import FORMAT
from rollq_schemas.queue.connection import WRITE_BYTES, Connection, RedisCommand, RedisFull
from rollq_schemas.queue.keys import lua_table
from rollq_schemas.status import QueueSettings

T = TypeVar("T")

# A batch of this size holds Redis for a few milliseconds at most.
BATCH_JOBS = 64
BATCH_BYTES = 1024 * 1024
INLINE_BYTES = 32 * 1024
# Lua hashes every byte of a string that it gets. A staged result avoids that at no cost, so its limit is lower.
INLINE_RESULT_BYTES = 4 * 1024

# A staged payload whose script never comes must outlast the upload of the others, on a slow link too.
_STAGED_SECONDS = 600
# A library may use those before it.
_LIBRARIES = (
    *("base", "workers", "lanes", "results", "episodes", "retention", "eviction", "jobs", "lengths"),
    *("forgetting", "control", "versions", "pins", "faults", "demand"),
)
# All other scripts must work at maxmemory, because they are how the memory is freed.
_GROWING_SCRIPTS = frozenset({"submit", "finish", "checkpoint", "admit_episode"})
# These write nothing that is not soon written again, so they do not wait for Redis's replicas.
_PASSING_SCRIPTS = frozenset(
    {"heartbeat", "survey", "sweep", "status", "inspect", "readers", "demand", "adapters_in_use", "admit_episode"}
)
# Redis undoes nothing after an error, so what was gathered until then must still be written.
_EPILOGUE = """local ok, reply = pcall(main)
flush_gathered()
flush_lanes()
flush_counts()
if not ok then error(reply, 0) end
return reply
"""
_COMMENT = re.compile(r"^ *--.*\n", re.MULTILINE)
_FUNCTION = re.compile(r"^local function (\w+)(?:.* end\n|.*\n(?:.*\n)*?end\n)", re.MULTILINE)
# The scripts are read at import, so that an upgrade on disk cannot hand a running worker those of another release.
_TEXTS = {
    prefix + file.name: file.read_text()
    for prefix in ("", "lib/")
    for file in (files(__package__) / "lua" / prefix).iterdir()
    if file.name.endswith(".lua")
}


def _without_unused_functions(code: str) -> str:
    """Lua builds every function anew at each call, which for a small batch costs more than the work."""
    code = _COMMENT.sub("", code)
    head, main, rest = code.partition("local function main()")
    while True:
        uses = Counter(re.findall(r"\w+", head + rest))
        unused = [match[0] for match in _FUNCTION.finditer(head) if uses[match[1]] == 1]
        if not unused:
            return head + main + rest
        for function in unused:
            head = head.replace(function, "")


@cache
def _source(name: str, with_flags: bool, past_the_limit: bool = False) -> tuple[str, str]:
    defaults = ", ".join(f"{field} = {value}" for field, value in msgspec.to_builtins(QueueSettings()).items())
    flags = "#!lua\n" if name in _GROWING_SCRIPTS and not past_the_limit else "#!lua flags=allow-oom\n"
    libraries = "".join(_TEXTS[f"lib/{library}.lua"] for library in _LIBRARIES)
    code = _without_unused_functions(f"{libraries}local function main()\n{_TEXTS[f'{name}.lua']}end\n{_EPILOGUE}")
    source = "".join(
        [
            flags if with_flags else "",
            lua_table(code),
            f"local FORMAT, DEFAULTS = {FORMAT}, {{{defaults}}}\n",
            f"local BATCH_JOBS, BATCH_BYTES, INLINE_BYTES = {BATCH_JOBS}, {BATCH_BYTES}, {INLINE_BYTES}\n",
            code,
        ]
    )
    return source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()


class Payloads:
    """The payloads of one script call."""

    def __init__(self, *, past_the_limit: bool = False) -> None:
        self.past_the_limit = past_the_limit
        self.inline: list[Payload] = []
        self.staged: dict[str, Payload] = {}

    def add(self, payload: Payload, inline_limit: int = INLINE_BYTES) -> int | str:
        """Returns the reference under which the script's `adopt` finds the payload."""
        payload = bytes(payload) if len(payload) <= WRITE_BYTES else payload
        if len(payload) <= inline_limit or self.past_the_limit:
            self.inline.append(payload)
            return len(self.inline) + 1
        token = os.urandom(12).hex()
        self.staged[token] = payload
        return token


async def run(connection: Connection, name: str, args: object, payloads: Payloads | None = None) -> Any:
    keys, payloads = connection.keys, payloads or Payloads()
    source, sha = _source(name, connection.has_script_flags, payloads.past_the_limit)
    # A Cluster refuses a script with a missing key while the slot moves. It would otherwise stop it halfway.
    operands: RedisCommand = (2, keys("control"), keys("absent"), msgspec.json.encode(args), *payloads.inline)
    staging: list[RedisCommand] = [
        ("SET", keys("staged", token), payload, "EX", _STAGED_SECONDS) for token, payload in payloads.staged.items()
    ]
    size = sum(map(len, [*payloads.staged.values(), *payloads.inline]))
    call_all = partial(connection.call_all, size=size, is_durable=name not in _PASSING_SCRIPTS)
    try:
        try:
            return (await call_all([*staging, ("EVALSHA", sha, *operands)]))[-1]
        except NoScriptError:
            # The script came last, so the payloads are staged already.
            return (await call_all([("EVAL", source, *operands)]))[-1]
    except RedisFull:
        if staging:
            await connection.call("UNLINK", *(keys("staged", token) for token in payloads.staged))
        raise


def batches(
    items: Iterable[T], size_of: Callable[[T], int] = lambda _: 0, max_bytes: int = BATCH_BYTES
) -> Iterator[list[T]]:
    """Runs of at most `BATCH_JOBS` items that stop once they reach `max_bytes`."""
    batch, total = [], 0
    for item in items:
        batch.append(item)
        total += size_of(item)
        if total >= max_bytes or len(batch) == BATCH_JOBS:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch
