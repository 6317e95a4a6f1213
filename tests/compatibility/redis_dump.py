"""A Redis database as its commands, in JSON Lines. Unlike an RDB file, it loads into any Redis or Valkey.

A key's time to live is kept as the time that was left, and the writer's working folder as `_FOLDER`.
"""

import base64
import json
import zlib

import redis

_FOLDER = "$FOLDER"


def _plain(value, folder):
    if isinstance(value, list | tuple):
        return [_plain(part, folder) for part in value]
    if not isinstance(value, bytes):
        return value
    try:
        # Lua's JSON escapes every slash.
        return value.decode().replace(str(folder), _FOLDER).replace(str(folder).replace("/", r"\/"), _FOLDER)
    except UnicodeDecodeError:
        assert bytes(folder) not in value, "a binary record names the working folder"
        return {"zlib": base64.b64encode(zlib.compress(value, 9)).decode()}


def _raw(value, folder):
    if isinstance(value, dict):
        return zlib.decompress(base64.b64decode(value["zlib"]))
    if isinstance(value, list):
        return [_raw(part, folder) for part in value]
    return value.replace(_FOLDER, str(folder)) if isinstance(value, str) else value


def _stream_commands(database, key):
    # This makes the stream even if all its entries have been deleted.
    yield "XADD", key, "MAXLEN", 0, "0-1", "none", ""
    for id, fields in database.xrange(key):
        yield "XADD", key, id, *_flat(fields.items())
    yield "XSETID", key, database.xinfo_stream(key)["last-generated-id"]
    for group in database.xinfo_groups(key):
        yield "XGROUP", "CREATE", key, group["name"], group["last-delivered-id"]
        for entry in database.xpending_range(key, group["name"], "-", "+", 10_000):
            yield "XCLAIM", key, group["name"], entry["consumer"], 0, entry["message_id"], "FORCE", "JUSTID"


def _flat(pairs):
    return [part for pair in pairs for part in pair]


def _commands(database, key):
    match database.type(key):
        case b"string":
            yield "SET", key, database.get(key)
        case b"hash":
            yield "HSET", key, *_flat(database.hgetall(key).items())
        case b"list":
            yield "RPUSH", key, *database.lrange(key, 0, -1)
        case b"set":
            yield "SADD", key, *sorted(database.smembers(key))
        case b"zset":
            yield "ZADD", key, *_flat(pair[::-1] for pair in database.zrange(key, 0, -1, withscores=True))
        case b"stream":
            yield from _stream_commands(database, key)
    if (left := database.pttl(key)) > 0:
        yield "PEXPIRE", key, left


def dump(url, folder):
    with redis.Redis.from_url(url) as database:
        commands = [command for key in sorted(database.keys()) for command in _commands(database, key)]
    return "".join(json.dumps(_plain(command, folder)) + "\n" for command in commands)


def load(url, lines, folder):
    with redis.Redis.from_url(url) as database, database.pipeline() as pipeline:
        # redis-py would misread the reply to XCLAIM with JUSTID, and no reply is needed.
        pipeline.response_callbacks = {}
        for line in lines.splitlines():
            pipeline.execute_command(*_raw(json.loads(line), folder))
        pipeline.execute()
