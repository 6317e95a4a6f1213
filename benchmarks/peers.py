"""arq and SAQ on rollout-shaped jobs. Run as a module, this is their worker."""

import asyncio
import contextlib
import logging
import sys
import time

import arq
import msgspec
import numpy as np
import redis.asyncio
import saq
import saq.queue.redis
import uvloop
from arq.connections import RedisSettings

PROMPT_TOKENS, OUTPUT_TOKENS = 512, 1024
CODEC = {"job_serializer": msgspec.msgpack.encode, "job_deserializer": msgspec.msgpack.decode}
OUTPUT = {"token_ids": bytes(4 * OUTPUT_TOKENS), "logprobs": bytes(4 * OUTPUT_TOKENS)}
TUNED = {"max_jobs": 256, "poll_delay": 0.01}
_CONNECTIONS = 64


def decoded(output):
    return np.frombuffer(output["token_ids"], "<i4"), np.frombuffer(output["logprobs"], "<f4")


async def instant(ctx, prompt):
    return OUTPUT


async def timed(ctx, tokens, step):
    """Stands for a rollout, and counts its tokens and its slot in Redis."""
    await ctx["redis"].incr("busy")
    for done in range(0, tokens, 50):
        await asyncio.sleep(min(50, tokens - done) * step)
        await ctx["redis"].incrby("tokens", min(50, tokens - done))
    await ctx["redis"].decr("busy")


@contextlib.asynccontextmanager
async def arq_pool(url):
    pool = await arq.create_pool(RedisSettings.from_dsn(url), **CODEC)
    yield pool
    await pool.aclose()


def saq_queue(url):
    connection = redis.asyncio.from_url(url)
    codec = {"dump": msgspec.msgpack.encode, "load": msgspec.msgpack.decode}
    return saq.queue.redis.RedisQueue(connection, max_concurrent_ops=_CONNECTIONS, **codec)


async def _in_parallel(function, items):
    room = asyncio.Semaphore(_CONNECTIONS)

    async def one(item):
        async with room:
            return await function(item)

    return await asyncio.gather(*map(one, items))


async def _read_in_bulk(connection, keys, field):
    """Far cheaper than either library's own wait, which asks after one job at a time."""
    deadline = time.monotonic() + 120
    while keys:
        if time.monotonic() > deadline:
            record = msgspec.msgpack.decode(payload) if (payload := await connection.get(keys[0])) else {}
            raise TimeoutError(f"the peer has no result for {keys[0]}: {record.get('status')}, {record.get('error')}")
        records = [
            payload and msgspec.msgpack.decode(payload).get(field) for payload in await connection.mget(keys[:256])
        ]
        finished = next((at for at, output in enumerate(records) if not output), len(records))
        for output in records[:finished]:
            decoded(output)
        keys = keys[finished:]
        if finished < len(records):
            await asyncio.sleep(0.05)


async def through_arq(pool, prompts):
    jobs = await _in_parallel(lambda prompt: pool.enqueue_job("instant", prompt.tobytes()), prompts)
    await _read_in_bulk(pool, [f"arq:result:{job.job_id}" for job in jobs], "r")


async def through_saq(queue, prompts):
    jobs = await _in_parallel(lambda prompt: queue.enqueue("instant", prompt=prompt.tobytes()), prompts)
    await _read_in_bulk(queue.redis, [job.id for job in jobs], "result")


_FLOOR = [
    "for i = 1, #ARGV do redis.call('RPUSH', 'floor:jobs', ARGV[i]) end",
    "return redis.call('LPOP', 'floor:jobs', 64)",
    "for i = 1, #ARGV, 2 do redis.call('SET', ARGV[i], ARGV[i + 1]) end",
    "local out = {} for i = 1, #ARGV do out[i] = redis.call('GET', ARGV[i]) end return out",
]


async def through_bare_lua(connection, prompts):
    """Four script calls per 64 jobs, in one process, with no leases, checks or records."""
    submit, claim, finish, read = map(connection.register_script, _FLOOR)
    encode, decode, mark = msgspec.msgpack.encode, msgspec.msgpack.decode, time.monotonic_ns()
    for start in range(0, len(prompts), 64):
        batch = {f"floor:{mark}:{start + at}": prompt for at, prompt in enumerate(prompts[start : start + 64])}
        await submit(args=[encode((id, prompt.tobytes())) for id, prompt in batch.items()])
        await finish(args=[part for job in await claim() for part in (decode(job)[0], encode(OUTPUT))])
        for payload in await read(args=list(batch)):
            decoded(decode(payload))


async def through_bare_lists(connection, prompt):
    """The least that any Redis queue does for one job: a push and a blocking pop each way."""
    await connection.rpush("floor:in", prompt.tobytes())
    decoded(msgspec.msgpack.decode((await connection.blpop("floor:out"))[1]))


async def _answer_bare_lists(url):
    connection = redis.asyncio.from_url(url)
    while await connection.blpop("floor:in"):
        await connection.rpush("floor:out", msgspec.msgpack.encode(OUTPUT))


async def drop_results(connection):
    for pattern in ("arq:result:*", "saq:job:*", "floor:*"):
        if keys := await connection.keys(pattern):
            await connection.delete(*keys)


def main(url, kind, *options):
    logging.disable(logging.INFO)
    if kind == "lists":
        return uvloop.run(_answer_bare_lists(url))
    if kind == "saq":

        async def serve():
            # SAQ's sweep aborts a job that a worker has taken and not yet begun. It runs as the worker starts, however
            # long its timer is, so only holding its lock prevents that.
            queue = saq_queue(url)
            await queue.redis.set(queue.namespace("sweep"), 1)
            await saq.Worker(queue, [instant], concurrency=int(options[0]), dequeue_timeout=1).start()

        return uvloop.run(serve())
    asyncio.set_event_loop(uvloop.new_event_loop())
    if kind == "tuned-arq":
        settings = TUNED
    else:
        # By default every arq worker reads the same few oldest jobs, which hides waiting jobs behind running ones.
        settings = {"max_jobs": int(options[0]), "job_timeout": float(options[1]), "queue_read_limit": 1024}
    return arq.Worker(
        [instant, timed], redis_settings=RedisSettings.from_dsn(url), log_results=False, **settings, **CODEC
    ).run()


if __name__ == "__main__":
    main(*sys.argv[1:])
