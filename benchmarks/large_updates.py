"""The worker's side of a delta, on real vLLM and a model of over 1 GB with a real MoE's number of tensors."""

import time

import psutil
import transformers

from benchmarks.harness import IMPORTS, Timer, alternate, bench, halted, ratios, sized, spread
from benchmarks.large_model import change_values, large_model
from benchmarks.real_engine import set_up_vllm
from benchmarks.updates import FLAGS, compared, start_directly
from rollq import Client, Job, Sampling
from tests.support.models import save_model
from tests.support.waiting import freeze_after_progress, until_status
from tests.support.workers import worker_command

ROUNDS = sized(3, 1)


def written(worker):
    """Bytes that it and its engine have handed to the kernel, or made the kernel write through a mapped file."""
    parent = psutil.Process(worker.process.pid)
    counters = [process.io_counters() for process in (parent, *parent.children(recursive=True))]
    return sum(max(one.write_chars, one.write_bytes) for one in counters)


class Trainer:
    """It keeps what each of its deltas has cost the worker."""

    def __init__(self, client, worker, model, folder):
        self.client, self.worker, self.model, self.folder = client, worker, model, folder
        self.writes, self.costs = [], []

    async def step(self, seed, share=0.01):
        """Returns when the worker learnt of the delta. Until then it is halted, as a real one has cores of its own."""
        with halted([self.worker]):
            changed, before = 2 * change_values(self.model, seed, share), written(self.worker)
            options = {"delta": True, "mode": "interrupt", "keep_cache": True, "wait": False}
            version = await self.client.publish_model(self.model, self.folder, **options)
            since = time.time()
        status = await until_status(self.client, lambda status: status.workers[0].version == version, 600)
        self.writes.append((written(self.worker) - before) / changed)
        self.costs.append(status.workers[0].last_update)
        return since

    async def rows(self, kind):
        """The time for a tensor is the same whatever has changed, so larger deltas show the time for a value."""
        writes, usual = self.writes[-ROUNDS:], self.costs[-ROUNDS:]
        yield f"{kind}, bytes written / bytes changed", spread(writes)
        for number in range(ROUNDS):
            await self.step(100 + number, share=0.1)
        for label, field in (("to get ready", "fetch_seconds"), ("to load", "load_seconds")):
            few, many = ([getattr(cost, field) for cost in costs] for costs in (usual, self.costs[-ROUNDS:]))
            yield f"{kind}, seconds {label} with 1% and 10% changed", f"{spread(few)} and {spread(many)}"


async def standstill():
    """A delta that changes 1% of a MoE of 1.2 GB: how long the engine stands still, and what the worker writes."""
    set_up_vllm()
    transformers.logging.disable_progress_bar()
    async with bench() as b:
        model, client = large_model(), b.client
        start = str(save_model(model, b.folder / "start"))
        probes = ("--worker-extension-cls", "tests.vllm.engine_weights.Extension")
        options = {"engine": "vllm", "model": start, "lease": 600, "checkpoint_interval": sized(0.3, 0.02)}
        options["allow_rpc"] = "longest_standstill,seconds_of_a_sparse_update"
        worker = await b.fleet.spawn(client, *FLAGS, *probes, environment=IMPORTS, **options)
        trainer, llm = Trainer(client, worker, model, f"file://{b.folder}/run"), start_directly(start, FLAGS)

        async def ask(method, *args):
            ((answer,),) = (await client.collective_rpc(method, args, timeout=600)).values()
            return answer

        async def through_rollq(number):
            sampling = Sampling(max_tokens=sized(1000, 1900), ignore_eos=True)
            batch = await client.submit(Job(prompt=range(100, 116), sampling=sampling))
            await freeze_after_progress(client, batch.ids)
            await client.resume()
            since = await trainer.step(number + 1)
            # The gap ends only with the rollout's next token.
            await client.generate([[1]], Sampling(max_tokens=1), timeout=600)
            await client.cancel(batch.ids)
            return await ask("longest_standstill", since)

        async def reload(_):
            with halted([worker]), Timer() as timer:
                await llm.collective_rpc("reload_weights", kwargs={"weights_path": start})
            return timer.seconds

        try:
            await ask("longest_standstill", 0)
            await trainer.step(0)
            times = await alternate({"rollq": through_rollq, "reload": reload}, ROUNDS)
        finally:
            llm.shutdown()
        yield "the engine's standstill / vLLM's reload_weights", compared(times["rollq"], times["reload"])
        yield "the same for a whole checkpoint", spread([trainer.costs[0].load_seconds / times["reload"][0]])
        for number in range(ROUNDS):
            await trainer.step(50 + number)
        async for row in trainer.rows("in place, idle engine"):
            yield row
        sparse = await ask("seconds_of_a_sparse_update", 0.01)
        yield "vLLM's own sparse update / its reload_weights", spread(ratios([sparse] * ROUNDS, times["reload"]))
        with halted([worker]):
            async with Client(b.server.url, "staged") as other:
                staging = b.fleet.run(worker_command(b.server.url, "staged", engine="sim", lease=600))
                await other.wait_for_workers(1, timeout=600)
                trainer = Trainer(other, staging, model, f"file://{b.folder}/staged")
                for number in range(ROUNDS + 2):
                    await trainer.step(number)
                async for row in trainer.rows("staged for a reload (simulated engine)"):
                    yield row
