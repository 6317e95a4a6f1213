"""The queue alone, on the simulated engine at zero time a step."""

import asyncio
import base64
import json
import statistics
import time

import numpy as np
import psutil

from benchmarks import peers
from benchmarks.harness import Timer, alternate, bench, cpu_seconds, halted, ratios, sized, spread
from rollq import Job, Result, Rollout, Sampling, Span
from rollq_schemas.codec.results import decode_result, encode_result
from tests.support.waiting import until_status

SAMPLING = Sampling(max_tokens=peers.OUTPUT_TOKENS)
JOBS_A_ROUND = sized(5000, 100)


def prompts(count):
    return list(np.random.default_rng(0).integers(0, 100_000, (count, peers.PROMPT_TOKENS), np.int32))


async def throughput():
    """Jobs a second from submit to decoded result, with one worker process on each side."""
    async with bench() as b, peers.arq_pool(b.server.url) as pool:
        (ours,) = await b.workers(1, slots=256)
        workers, saq_queue = (
            {"rollq": ours, "arq": b.peer("tuned-arq"), "SAQ": b.peer("saq", 64)},
            peers.saq_queue(b.server.url),
        )
        runs = {
            "rollq": lambda batch: b.client.generate(batch, SAMPLING),
            "arq": lambda batch: peers.through_arq(pool, batch),
            "SAQ": lambda batch: peers.through_saq(saq_queue, batch),
            "bare Lua": lambda batch: peers.through_bare_lua(pool, batch),
        }
        costs = []

        def side(name):
            async def rate(number):
                batch = prompts(JOBS_A_ROUND)
                # A worker that was halted first catches up with its timers.
                await runs[name](batch[:64])
                with halted([worker for other, worker in workers.items() if other != name]):
                    before = cpu_of_each(b, ours)
                    with Timer() as timer:
                        await runs[name](batch)
                    if name == "rollq" and number:
                        costs.append((cpu_of_each(b, ours) - before) / len(batch))
                await b.client.purge()
                await peers.drop_results(pool)
                return len(batch) / timer.seconds

            return rate

        rates = await alternate({name: side(name) for name in runs}, 3)
        await saq_queue.disconnect()
    yield from_rates(rates, "jobs a second")
    yield "rollq / the faster of arq and SAQ", spread(ratios(rates["rollq"], map(max, rates["arq"], rates["SAQ"])))
    yield "rollq / bare Lua", spread(ratios(rates["rollq"], rates["bare Lua"]))
    yield from_costs(costs)


def cpu_of_each(b, worker):
    return np.array([time.process_time(), cpu_seconds(worker.process.pid), b.redis_cpu()])


def from_costs(seconds_per_job):
    parts = zip(("client", "worker", "Redis"), np.array(seconds_per_job).T * 1e6, strict=True)
    return from_rates(dict(parts), "rollq's microseconds of CPU a job")


def from_rates(figures, unit):
    return unit, "; ".join(f"{name} {spread(values)}" for name, values in figures.items())


async def latency():
    """One job at a time on an idle queue."""
    async with bench() as b, peers.arq_pool(b.server.url) as pool:
        (ours,) = await b.workers(1)
        workers = {"rollq": ours, "arq": b.peer("tuned-arq"), "bare lists": b.peer("lists")}
        (prompt,), pauses, costs = prompts(1), np.random.default_rng(0), []

        async def with_arq():
            handle = await pool.enqueue_job("instant", prompt.tobytes())
            peers.decoded(await handle.result(poll_delay=0.001))

        runs = {
            "rollq": lambda: b.client.generate([prompt], SAMPLING),
            "arq": with_arq,
            "bare lists": lambda: peers.through_bare_lists(pool, prompt),
        }

        def side(name):
            async def milliseconds(number):
                await runs[name]()
                with halted([worker for other, worker in workers.items() if other != name]):
                    times, before = [], cpu_of_each(b, ours)
                    for _ in range(sized(200, 5)):
                        # Out of step with arq's poll, as real arrivals are.
                        await asyncio.sleep(pauses.uniform(0.002, 0.012))
                        with Timer() as timer:
                            await runs[name]()
                        times.append(timer.seconds * 1000)
                    if name == "rollq" and number:
                        costs.append((cpu_of_each(b, ours) - before) / len(times))
                return times

            return milliseconds

        times = await alternate({name: side(name) for name in runs}, 3)
    medians = {name: list(map(statistics.median, rounds)) for name, rounds in times.items()}
    yield from_rates(medians, "median, ms")
    yield "p99, ms", "; ".join(f"{name} {np.percentile(rounds, 99):.2f}" for name, rounds in times.items())
    for name in ("rollq", "bare lists"):
        yield f"{name} / arq", spread(ratios(medians[name], medians["arq"]))
    yield from_costs(costs)


async def codec():
    """A 32,000-token result with 48 x 8 experts."""
    random, tokens = np.random.default_rng(0), sized(32_000, 100)
    arrays = {
        "token_ids": random.integers(0, 150_000, tokens, np.int32),
        "logprobs": -random.random(tokens, np.float32),
        "experts": random.integers(0, 128, (tokens, 48, 8), np.uint8),
    }
    rollout = Rollout(**arrays, finish_reason="length", versions=[Span(1, "0" * 16, 0, tokens)])
    result, sizes = Result(id="a", status="done", prompt_ids=np.ones(1, np.int32), rollouts=[rollout]), {}

    def side(name, encode, decode):
        async def milliseconds(_):
            with Timer() as timer:
                decode(payload := encode())
            sizes[name] = len(payload) / sum(array.nbytes for array in arrays.values())
            return timer.seconds * 1000

        return milliseconds

    codecs = {
        "rollq": (lambda: encode_result(result), decode_result),
        "JSON lists": (
            lambda: json.dumps({name: array.tolist() for name, array in arrays.items()}, separators=(",", ":")),
            lambda text: [np.array(value, arrays[name].dtype) for name, value in json.loads(text).items()],
        ),
        "base64": (
            lambda: json.dumps({name: base64.b64encode(array).decode() for name, array in arrays.items()}),
            lambda text: [
                np.frombuffer(base64.b64decode(v), arrays[name].dtype) for name, v in json.loads(text).items()
            ],
        ),
    }
    times = await alternate({name: side(name, *pair) for name, pair in codecs.items()}, 3)
    yield from_rates(times, "encode and decode, ms")
    yield "size / raw bytes", "; ".join(f"{name} {sizes[name]:.5f}" for name in codecs)
    for peer in ("JSON lists", "base64"):
        yield f"times faster than {peer}", spread(ratios(times[peer], times["rollq"]))


async def worker_cpu():
    """512 sequences at 20,000 tokens a second, with checkpoints at their default interval."""
    for label, experts in (("dense", {}), ("48 x 8 experts", {"sim_experts": "48x8x128"})):
        async with bench() as b:
            (worker,) = await b.workers(1, slots=512, sim_step_ms=25.6, **experts)
            count = sized(500, 20)
            lengths = np.random.default_rng(0).integers(20, 1000, count).tolist()
            jobs = [
                Job(prompt=p, sampling=Sampling(max_tokens=n), n=8)
                for p, n in zip(prompts(count), lengths, strict=True)
            ]
            reader = asyncio.create_task((await b.client.submit(jobs)).results())
            await until_status(b.client, lambda status: status.workers[0].tokens_per_second)
            await asyncio.sleep(sized(8, 0))

            def counters(worker=worker, b=b):
                traffic = b.server.admin.info("stats")
                moved = traffic["total_net_input_bytes"] + traffic["total_net_output_bytes"]
                return np.array([time.monotonic(), cpu_seconds(worker.process.pid), b.redis_cpu(), moved])

            windows = []
            for _ in range(3):
                before = counters()
                await asyncio.sleep(sized(5, 0.1))
                change = counters() - before
                windows.append(change[1:] / change[0])
            rate = (await b.client.status()).workers[0].tokens_per_second
            reader.cancel()
        worker_share, redis_share, traffic = np.array(windows).T
        yield f"{label}: tokens a second", f"{rate:,.0f}"
        yield f"{label}: % of one core", f"worker {spread(worker_share * 100, 2)}; Redis {spread(redis_share * 100, 2)}"
        yield f"{label}: bytes a token through Redis", spread(traffic / rate)


async def memory():
    """The worker's and Redis's memory at the default limits, under which Redis keeps the latest 100,000 jobs."""
    async with bench("--appendonly", "no") as b:
        (worker,) = await b.workers(1, slots=256)
        results, done, batch = b.client.consume("trainer"), 0, [prompt[:16] for prompt in prompts(sized(5000, 100))]
        for target in sized((100_000, 200_000, 300_000), (100, 200)):
            while done < target:
                await b.client.submit([Job(prompt=prompt, sampling=Sampling(max_tokens=16)) for prompt in batch])
                await b.client.ack("trainer", [(await anext(results)).id for _ in batch])
                done += len(batch)
            await until_status(b.client, lambda status: status.done <= status.settings.max_retained, 120)
            resident, used = psutil.Process(worker.process.pid).memory_info().rss, b.server.admin.info()["used_memory"]
            yield f"{target:,} consumed jobs, MB", f"worker {resident / 1e6:.1f}; Redis {used / 1e6:.1f}"
