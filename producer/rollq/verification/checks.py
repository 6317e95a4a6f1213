"""Takes a worker through each kind of update and requeue, and judges its rollouts after each.

A check does its step and returns results, and `Checks.run` judges them all alike. Each span of a rollout must be
close to transformers with the weights that the span names. It must also be closer to those than to the wrong weights,
which are another variant of the model. A check that has to catch a rollout in the middle returns no
results if it missed, and is then tried again with longer rollouts.
"""

import asyncio
import contextlib
import importlib.util
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rollq.client import Client
from rollq.verification import Finding, limits_for
from rollq.verification.reference import Gaps, Variants, measure, with_adapter
from rollq_schemas.errors import RollqError
from rollq_schemas.jobs import ApiRequest, Job, Sampling
from rollq_schemas.results import Result, Rollout, Span
from rollq_schemas.status import WorkerStatus

# This many tokens of a rollout are enough for a steady mean gap.
_TOKENS = 16
# A rollout must run for about a second to be caught in the middle. transformers needs too long for more tokens.
_INTERRUPTED_SECONDS, _LONGEST_INTERRUPTED = 1.0, 4096
_ADAPTED_LAYERS = ("o_proj", "v_proj", "c_attn", "query_key_value")
_QUESTIONS = ("Tell me a strange story about a ferry.", "Now list twenty unrelated words.")
_CHAT = [{"role": "user", "content": _QUESTIONS[0]}]
# A request would otherwise get the defaults of the model's generation config, which transformers' side does not apply.
_PLAIN = {"temperature": 1, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "ignore_eos": True}

Check = Callable[[], Awaitable[list[Result]]]


class _Skipped(Exception):
    """The check does not apply, for the reason given."""


class Checks:
    """For a queue that nobody else uses. `worker` serves `model`, which lies at `source`. Each step has `timeout`."""

    def __init__(
        self,
        client: Client,
        worker: WorkerStatus,
        model: Any,
        source: str,
        prompts: Sequence[Sequence[int]],
        folder: Path,
        timeout: float,
    ) -> None:
        config = worker.engine_config
        assert config is not None
        self._client, self._worker, self._source, self._folder, self._timeout = client, worker, source, folder, timeout
        self._context, self._prompts = config.context, [prompt[: config.context // 2] for prompt in prompts]
        # A worker that returns sampling masks needs a top_k.
        self._top_k = 20 if config.sampling_masks else 0
        self._variants, self._variant_of = Variants(model), {worker.version or 0: 0}
        self._layers = sorted({path.rpartition(".")[2] for path, _ in model.named_modules()} & {*_ADAPTED_LAYERS})
        self._seconds_per_token, self._attempt = 0.0, 0

    async def run(self) -> AsyncIterator[Finding]:
        # Each check has the variant that stands for its wrong weights. None is the one under which a rollout began,
        # without its adapter.
        checks: dict[str, tuple[Check, int | None]] = {
            "fresh": (self._fresh, 1),
            "publish_model": (self._publish_model, 0),
            "send_weights": (self._send_weights, 1),
            "interrupt": (self._interrupt, None),
            "update_weights": (self._update_weights, 3),
            "sleep and wake": (self._sleep, 1),
            "adapter": (self._adapter, None),
            "delta": (self._delta, 7),
            "API request": (self._api_request, 7),
            "episode": (self._episode, 7),
        }
        for name, (check, wrong_variant) in checks.items():
            try:
                yield await asyncio.to_thread(self._judge, name, await self._results_of(check), wrong_variant)
            except _Skipped as reason:
                yield Finding(check=name, skipped=str(reason))
            except RollqError as error:
                yield Finding(check=name, problem=str(error))
            except TimeoutError:
                yield Finding(check=name, problem=f"a rollout did not go on within {self._timeout:g} s")

    async def _results_of(self, check: Check) -> list[Result]:
        for attempt in range(3):
            self._attempt = attempt
            if results := await check():
                return results
        raise _Skipped("the rollout ended before it could be interrupted")

    def _judge(self, check: str, results: list[Result], wrong_variant: int | None) -> Finding:
        rollouts = [(result, rollout) for result in results for rollout in result.rollouts]
        if wrong_variant is None:
            wrong_variant = self._variant_of[results[0].rollouts[0].versions[0].version]
        # Only a rollout's last span is compared with the wrong weights, since those may be right for an earlier one.
        model = self._variants.become(wrong_variant)
        wrong = float(np.concatenate([measure(model, *one, one[1].versions[-1]).logprobs for one in rollouts]).mean())
        spans = [self._measure(result, rollout, span) for result, rollout in rollouts for span in rollout.versions]
        gaps, experts = (np.concatenate(column) for column in zip(*spans, strict=True))
        mean, equal = float(gaps.mean()), float(experts.mean()) if len(experts) else None
        limits, problem = limits_for(self._worker), None
        if not mean <= limits.gap:
            problem = f"the logprobs differ from transformers' by {mean:.2g} on average, and the limit is {limits.gap}"
        elif wrong < mean:
            problem = "the logprobs are closer to those of other weights than to those of the version that they name"
        elif equal is not None and equal < limits.experts:
            problem = f"only {equal:.1%} of the experts are transformers', and the limit is {limits.experts:.1%}"
        return Finding(
            check=check,
            tokens=len(gaps),
            mean_gap=mean,
            largest_gap=float(gaps.max()),
            gap_to_other_weights=wrong,
            equal_experts=equal,
            problem=problem,
        )

    def _measure(self, result: Result, rollout: Rollout, span: Span) -> Gaps:
        """Against the weights that the span names."""
        model = self._variants.become(self._variant_of[span.version])
        with with_adapter(model, self._layers) if result.adapter else contextlib.nullcontext():
            return measure(model, result, rollout, span)

    async def _fresh(self) -> list[Result]:
        results = await self._generate()
        self._seconds_per_token = results[0].rollouts[0].timing.between_tokens or 0.0
        return results

    async def _publish_model(self) -> list[Result]:
        await self._publish(1)
        return await self._generate()

    async def _send_weights(self) -> list[Result]:
        await self._client.send_weights(*await self._next_version(2), host="127.0.0.1", timeout=self._timeout)
        return await self._generate()

    async def _interrupt(self) -> list[Result]:
        sampling = self._sampling(self._length(self._context - len(self._prompts[0])))
        batch = await self._client.submit(Job(prompt=self._prompts[0], sampling=sampling, stream=True))
        await self._until_started(ids=batch.ids)
        await self._client.pause("freeze", timeout=self._timeout)
        try:
            await self._publish(3 + self._attempt, mode="interrupt")
        finally:
            await self._client.resume(timeout=self._timeout)
        spans = (results := _completed(await batch.results(self._timeout)))[0].rollouts[0].versions
        return results if len(spans) == 2 and spans[1].end - spans[1].start >= _TOKENS else []

    async def _update_weights(self) -> list[Result]:
        version, _ = await self._next_version(0)
        await self._client.update_weights(version, self._source, timeout=self._timeout)
        return await self._generate()

    async def _sleep(self) -> list[Result]:
        if not self._worker.can_sleep:
            raise _Skipped("it needs --enable-sleep-mode")
        try:
            await self._client.sleep(2, timeout=self._timeout)
        finally:
            await self._client.wake(timeout=self._timeout)
        return await self._generate()

    async def _adapter(self) -> list[Result]:
        if not self._worker.has_lora or importlib.util.find_spec("peft") is None:
            raise _Skipped("it needs peft" if self._worker.has_lora else "it needs --enable-lora")
        if not self._layers:
            raise _Skipped(f"the model has no layer called {' or '.join(_ADAPTED_LAYERS)}")
        with with_adapter(self._variants.model, self._layers) as model:
            await self._client.publish_model(model, self._folder, adapter="verify", timeout=self._timeout)
        results = await self._generate(adapter="verify")
        await self._client.unload_adapter("verify", timeout=self._timeout)
        return results

    async def _delta(self) -> list[Result]:
        """The first call writes a whole checkpoint. The worker then has to patch its copy twice."""
        for variant in (6, 7, 1):
            await self._publish(variant, delta=True)
        if (kind := (await self._client.status()).publications[0].kind) != "delta":
            raise RollqError(f"the model went as a {kind}, and not as a delta")
        return await self._generate()

    async def _api_request(self) -> list[Result]:
        """vLLM's serving code answers it, and is given the stored tokens again after the requeue."""
        body = _PLAIN | {"max_tokens": self._length(self._context // 2), "top_k": self._top_k, "stream": True}
        chat = ApiRequest("/v1/chat/completions", body | {"messages": _CHAT})
        request = chat if await self._takes_chats() else ApiRequest("/v1/completions", body | {"prompt": _QUESTIONS[0]})
        batch = await self._client.submit(Job(request=request))
        await self._requeue(ids=batch.ids)
        results = _completed(await batch.results(self._timeout))
        return results if self._was_requeued(results[0]) else []

    async def _episode(self) -> list[Result]:
        """The second turn goes on from the tokens of the first, and is requeued."""
        if not await self._takes_chats():
            raise _Skipped("it needs a chat template")
        episode = await self._client.episode(sampling=self._sampling(self._length(self._context // 4)))
        reply = await asyncio.wait_for(episode.chat(_CHAT), self._timeout)
        turn = asyncio.create_task(episode.chat([*_CHAT, reply, {"role": "user", "content": _QUESTIONS[1]}]))
        try:
            await self._requeue(session=episode.id, earlier=1, unless=turn)
            await asyncio.wait_for(turn, self._timeout)
        finally:
            turn.cancel()
        await episode.finish(0)
        return episode.turns if self._was_requeued(episode.turns[1]) else []

    async def _next_version(self, variant: int) -> tuple[int, Any]:
        """Its number and its model."""
        self._variant_of[version := max(self._variant_of) + 1] = variant
        return version, await asyncio.to_thread(self._variants.become, variant)

    async def _publish(self, variant: int, **options: Any) -> None:
        version, model = await self._next_version(variant)
        await self._client.publish_model(model, self._folder, version=version, keep=1, timeout=self._timeout, **options)

    def _sampling(self, tokens: int) -> Sampling:
        return Sampling(max_tokens=tokens, ignore_eos=True, top_k=self._top_k)

    def _length(self, room: int) -> int:
        """Of a rollout that is to be caught in the middle."""
        length = max(2 * _TOKENS, math.ceil(_INTERRUPTED_SECONDS / max(self._seconds_per_token, 1e-4)))
        return min(length * 4**self._attempt, room, _LONGEST_INTERRUPTED)

    async def _served_version(self) -> int | None:
        """It raises if an earlier check has left the worker without weights, since no job would then end."""
        status = await self._client.status()
        if status.workers and all(worker.state == "needs_weights" for worker in status.workers):
            raise RollqError(status.obstacle)
        return status.version

    async def _generate(self, adapter: str | None = None) -> list[Result]:
        version, sampling = await self._served_version(), self._sampling(_TOKENS)
        results = await self._client.generate(self._prompts, sampling, n=2, adapter=adapter, timeout=self._timeout)
        for rollout in (rollout for result in _completed(results) for rollout in result.rollouts):
            if (versions := [span.version for span in rollout.versions]) != [version]:
                raise RollqError(f"a rollout names the versions {versions}, and the queue is at {version}")
        return results

    async def _takes_chats(self) -> bool:
        await self._served_version()
        (result,) = await self._client.generate([_CHAT], self._sampling(1), timeout=self._timeout)
        return result.error is None or result.error.code != "invalid_job"

    async def _until_started(self, earlier: int = 0, unless: asyncio.Task[Any] | None = None, **which: Any) -> None:
        """Wait for a token of the job that follows so many `earlier` ones, unless the call behind it ends first."""
        async with asyncio.timeout(self._timeout):
            while not any(job.tokens or job.finished_at for job in (await self._client.jobs(**which))[earlier:]):
                if unless is not None and unless.done():
                    return
                await asyncio.sleep(0.005)

    async def _requeue(self, **job: Any) -> None:
        # A request with a sampling mask stores no tokens on its way, so a requeue would only begin it again.
        if not self._top_k:
            await self._until_started(**job)
            await self._client.pause("handback", timeout=self._timeout)
            await self._client.resume(timeout=self._timeout)

    def _was_requeued(self, result: Result) -> bool:
        """Or would have been, but for its sampling mask."""
        return bool(self._top_k) or all(rollout.continued or rollout.restarted for rollout in result.rollouts)


def _completed(results: list[Result]) -> list[Result]:
    for result in results:
        if result.error is not None:
            raise RollqError(f"a job ended with {result.error.code}: {result.error.message}")
    return results
