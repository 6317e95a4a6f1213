"""What a teacher's scores cost in Redis and on the wire. The engine is simulated, and its arrays have real shapes."""

import numpy as np

from benchmarks.harness import bench, sized
from rollq import Job, Sampling
from rollq.client.scoring import Score, score_jobs, with_scores

TOP_K = 256


async def _sizes(top_k, prompt, shortest, longest):
    """The bytes that Redis holds, takes in and sends out, over those of the scores' arrays."""
    async with bench() as b:
        await b.workers(1, slots=256)
        random, admin = np.random.default_rng(0), b.server.admin
        samplings = [
            Sampling(max_tokens=int(length), logprobs=TOP_K)
            for length in random.integers(shortest, longest + 1, sized(32, 2))
        ]
        jobs = [Job(prompt=random.integers(0, 150_000, prompt), sampling=one, n=2) for one in samplings]
        groups = await (await b.client.submit(jobs)).results(300)
        await b.client.purge()

        def counters():
            info = admin.info()
            held = sum(admin.memory_usage(key, samples=0) or 0 for key in admin.scan_iter(count=1000))
            return np.array([held, info["total_net_input_bytes"], info["total_net_output_bytes"]])

        before, packed = counters(), 0
        for group in groups:
            batch = await b.client.submit(await score_jobs(Score(b.client, top_k=top_k), group, group.id))
            for rollout in with_scores(group, "teacher", await batch.results(300)).rollouts:
                scores = rollout.scores["teacher"]
                packed += scores.logprobs.nbytes + scores.top_ids.nbytes + scores.top_logprobs.nbytes
        return (counters() - before) / packed


async def scores():
    """Bytes of top-256 scores over those of their arrays, with the jobs that ask for them."""
    shapes = sized([(512, 256, 256), (10_000, 256, 256), (2000, 100, 2000)], [(20, 4, 8)])
    for top_k, whose in ((TOP_K, "the teacher's"), ("student", "the student's")):
        for prompt, shortest, longest in shapes:
            held, taken, sent = await _sizes(top_k, prompt, shortest, longest)
            replies = f"{shortest:,}" if shortest == longest else f"{shortest:,} to {longest:,}"
            label = f"{whose} ids, {replies} tokens after a prompt of {prompt:,}"
            yield label, f"in Redis {held:.2f}; to Redis {taken:.2f}; from Redis {sent:.2f}"
