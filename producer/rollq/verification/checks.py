"""Takes a fleet through each kind of update and requeue, and judges its rollouts after each."""

import asyncio
import contextlib
import importlib.util
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from msgspec.structs import replace

from rollq.client import Client
from rollq.verification.judge import Gaps, measure
from rollq.verification.report import Finding, Limits
from rollq.verification.variants import Variants
from rollq_schemas.errors import RollqError
from rollq_schemas.jobs import ApiRequest, Job, Sampling
from rollq_schemas.results import Result

_TOKENS = 16
_ADAPTER = "verify"
_ADAPTED_LAYERS = ("o_proj", "v_proj", "c_attn", "query_key_value")
# A rollout must run long enough to be caught in the middle, however fast the engine is.
_INTERRUPTED_SECONDS = 1.0
_LONGEST_INTERRUPTED = 4096
_QUESTIONS = ("Tell me a strange story about a ferry.", "Now list twenty unrelated words.")
# A request would otherwise get the defaults of the model's generation config, which transformers' side does not apply.
_PLAIN = {"temperature": 1, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "ignore_eos": True}
_NEVER_CAUGHT = "the rollout ended before it could be interrupted"

T = TypeVar("T")
Check = Callable[[], Awaitable[Finding]]


class Checks:
    """For a queue that nobody else uses. `model` is what its workers serve now, and `source` is where it lies."""

    def __init__(
        self,
        client: Client,
        model: Any,
        source: str,
        prompts: Sequence[Sequence[int]],
        folder: Path,
        limits: Limits,
        timeout: float,
    ) -> None:
        self._client = client
        self._variants = Variants(model)
        self._source = source
        self._prompts = prompts
        self._folder = folder
        self._limits = limits
        self._timeout = timeout
        self._version = 0
        self._variant_of: dict[int, int] = {}
        self._seconds_per_token = 0.0
        self._context = 0
        self._top_k = 0

    async def run(self, without: Collection[str] = ()) -> AsyncIterator[Finding]:
        status = await self._client.status()
        traits = status.workers[0].traits
        self._version, self._context = status.version or 0, int(traits["the context (--max-model-len)"])
        self._variant_of[self._version] = 0
        self._top_k = 20 if traits["--return-sampling-mask"] == "on" else 0
        # Prompts are long so that they fill blocks of the prefix cache, which an update must not leave behind.
        self._prompts = [prompt[: self._context // 2] for prompt in self._prompts]
        checks: dict[str, Check] = {
            "fresh": self._fresh,
            "publish_model": self._publish_model,
            "send_weights": self._send_weights,
            "interrupt": self._interrupt,
            "update_weights": self._update_weights,
            "sleep and wake": self._sleep,
            "adapter": self._adapter,
            "delta": self._delta,
            "API request": self._api_request,
            "episode": self._episode,
        }
        for name in (name for name in checks if name not in without):
            try:
                finding = await checks[name]()
            except RollqError as error:
                finding = Finding(problem=str(error))
            yield replace(finding, check=name)
        self._variants.become(0)

    async def _fresh(self) -> Finding:
        results = await self._generate()
        self._seconds_per_token = results[0].rollouts[0].timing.between_tokens or 0.0
        return await self._judge(results, other=1)

    async def _publish_model(self) -> Finding:
        await self._publish(1)
        return await self._judge(await self._generate(), other=0)

    async def _delta(self) -> Finding:
        """The first call writes a whole checkpoint. The worker then has to patch its copy twice."""
        for variant in (6, 7, 1):
            await self._publish(variant, delta=True)
        if (kind := (await self._client.status()).publications[0].kind) != "delta":
            return Finding(problem=f"the model went as a {kind}, and not as a delta")
        return await self._judge(await self._generate(), other=7)

    async def _send_weights(self) -> Finding:
        model = await self._next_version(2)
        await self._client.send_weights(self._version, model, host="127.0.0.1", timeout=self._timeout)
        return await self._judge(await self._generate(), other=1)

    async def _interrupt(self) -> Finding:
        client = self._client
        for variant, length in enumerate(self._lengths(self._context - len(self._prompts[0])), 3):
            batch = await client.submit(Job(prompt=self._prompts[0], sampling=self._sampling(length), stream=True))
            await self._until_started(ids=batch.ids)
            await client.pause("freeze", timeout=self._timeout)
            try:
                await self._publish(variant, mode="interrupt")
            finally:
                await client.resume(timeout=self._timeout)
            results = _completed(await batch.results(self._timeout))
            if len(spans := results[0].rollouts[0].versions) == 2 and spans[1].end - spans[1].start >= _TOKENS:
                return await self._judge(results, other=self._variant_of[spans[0].version])
        return Finding(skipped=_NEVER_CAUGHT)

    async def _api_request(self) -> Finding:
        """vLLM's serving code answers it, and is given the stored tokens again after the requeue."""
        await self._check_serving()
        chat = ApiRequest("/v1/chat/completions", {"messages": [{"role": "user", "content": _QUESTIONS[0]}]})
        request = chat if await self._has_chat_template() else ApiRequest("/v1/completions", {"prompt": _QUESTIONS[0]})
        assert isinstance(request.body, dict)
        for length in self._lengths(self._context // 2):
            settings = _PLAIN | {"max_tokens": length, "top_k": self._top_k, "stream": True}
            batch = await self._client.submit(Job(request=replace(request, body=request.body | settings)))
            await self._requeue(ids=batch.ids)
            if self._are_worth_judging(results := _completed(await batch.results(self._timeout))):
                return await self._judge(results, other=7)
        return Finding(skipped=_NEVER_CAUGHT)

    async def _episode(self) -> Finding:
        """The second turn goes on from the tokens of the first, and is requeued."""
        await self._check_serving()
        if not await self._has_chat_template():
            return Finding(skipped="it needs a chat template")
        for length in self._lengths(self._context // 4):
            episode = await self._client.episode(sampling=self._sampling(length))
            messages = [{"role": "user", "content": _QUESTIONS[0]}]
            messages += [await self._in_time(episode.chat(messages)), {"role": "user", "content": _QUESTIONS[1]}]
            turn = asyncio.create_task(episode.chat(messages))
            try:
                await self._requeue(session=episode.id, earlier=1, unless=turn)
                await self._in_time(turn)
            finally:
                turn.cancel()
            await episode.finish(0)
            if self._are_worth_judging(episode.turns[1:]):
                return await self._judge(episode.turns, other=7)
        return Finding(skipped=_NEVER_CAUGHT)

    async def _has_chat_template(self) -> bool:
        chat = [{"role": "user", "content": _QUESTIONS[0]}]
        (result,) = await self._client.generate([chat], self._sampling(1), timeout=self._timeout)
        return result.error is None or "chat template" not in result.error.message

    def _lengths(self, room: int) -> list[int]:
        """The lengths of three tries at catching a rollout in the middle."""
        length = max(2 * _TOKENS, math.ceil(_INTERRUPTED_SECONDS / max(self._seconds_per_token, 1e-4)))
        return [min(length * factor, room, _LONGEST_INTERRUPTED) for factor in (1, 4, 16)]

    async def _requeue(self, **job: Any) -> None:
        # A request with a sampling mask stores no tokens on its way, so a requeue would only begin it again.
        if not self._top_k:
            await self._until_started(**job)
            await self._client.pause("handback", timeout=self._timeout)
            await self._client.resume(timeout=self._timeout)

    def _are_worth_judging(self, results: list[Result]) -> bool:
        rollouts = [rollout for result in results for rollout in result.rollouts]
        return bool(self._top_k) or all(rollout.continued or rollout.restarted for rollout in rollouts)

    async def _update_weights(self) -> Finding:
        await self._next_version(0)
        await self._client.update_weights(self._version, self._source, timeout=self._timeout)
        return await self._judge(await self._generate(), other=3)

    async def _sleep(self) -> Finding:
        try:
            await self._client.sleep(2, timeout=self._timeout)
        except RollqError as error:
            if "--enable-sleep-mode" not in str(error):
                raise
            return Finding(skipped="it needs --enable-sleep-mode")
        finally:
            await self._client.wake(timeout=self._timeout)
        return await self._judge(await self._generate(), other=1)

    async def _adapter(self) -> Finding:
        if importlib.util.find_spec("peft") is None:
            return Finding(skipped="it needs peft")
        served = self._variant_of[(await self._client.status()).version or 0]
        base = await asyncio.to_thread(self._variants.become, served)
        layers = sorted({path.rpartition(".")[2] for path, _ in base.named_modules()}.intersection(_ADAPTED_LAYERS))
        if not layers:
            return Finding(skipped=f"the model has no layer called {' or '.join(_ADAPTED_LAYERS)}")
        with _adapted(base, layers) as model:
            try:
                await self._client.publish_model(model, self._folder, adapter=_ADAPTER, timeout=self._timeout)
            except RollqError as error:
                if "--enable-lora" not in str(error):
                    raise
                return Finding(skipped="it needs --enable-lora")
            results = await self._generate(adapter=_ADAPTER)
            await self._client.unload_adapter(_ADAPTER, timeout=self._timeout)
            gaps = await asyncio.to_thread(self._measure, results)
        return self._verdict(gaps, await asyncio.to_thread(self._measure, results))

    async def _publish(self, variant: int, **options: Any) -> None:
        model = await self._next_version(variant)
        options |= {"version": self._version, "keep": 1, "timeout": self._timeout}
        await self._client.publish_model(model, self._folder, **options)

    async def _next_version(self, variant: int) -> Any:
        self._version += 1
        self._variant_of[self._version] = variant
        return await asyncio.to_thread(self._variants.become, variant)

    def _sampling(self, tokens: int) -> Sampling:
        return Sampling(max_tokens=tokens, ignore_eos=True, top_k=self._top_k)

    async def _check_serving(self) -> int | None:
        """Returns the version that the queue serves."""
        status = await self._client.status()
        if status.workers and all(worker.state == "needs_weights" for worker in status.workers):
            raise RollqError(status.obstacle)
        return status.version

    async def _generate(self, adapter: str | None = None) -> list[Result]:
        version, sampling = await self._check_serving(), self._sampling(_TOKENS)
        results = await self._client.generate(self._prompts, sampling, n=2, adapter=adapter, timeout=self._timeout)
        for rollout in (rollout for result in _completed(results) for rollout in result.rollouts):
            if (versions := [span.version for span in rollout.versions]) != [version]:
                raise RollqError(f"a rollout names the versions {versions}, and the queue is at {version}")
        return results

    async def _until_started(self, earlier: int = 0, unless: asyncio.Task[Any] | None = None, **which: Any) -> None:
        """Wait for a token of the job that follows so many `earlier` ones, unless the call behind it ends first."""

        async def poll() -> None:
            while not any(job.tokens or job.finished_at for job in (await self._client.jobs(**which))[earlier:]):
                if unless is not None and unless.done():
                    return
                await asyncio.sleep(0.005)

        await self._in_time(poll())

    async def _in_time(self, step: Awaitable[T]) -> T:
        try:
            return await asyncio.wait_for(step, self._timeout)
        except TimeoutError:
            raise RollqError(f"a rollout did not go on within {self._timeout:g} s") from None

    async def _judge(self, results: list[Result], other: int) -> Finding:
        gaps = await asyncio.to_thread(self._measure, results)
        return self._verdict(gaps, await asyncio.to_thread(self._measure, results, other))

    def _measure(self, results: list[Result], instead: int | None = None) -> list[Gaps]:
        """Measure every span against its own weights or, with `instead`, each last span against that variant."""
        gaps = []
        for result in results:
            for rollout in result.rollouts:
                for span in rollout.versions if instead is None else rollout.versions[-1:]:
                    model = self._variants.become(self._variant_of[span.version] if instead is None else instead)
                    gaps.append(measure(model, result, rollout, span))
        return gaps

    def _verdict(self, gaps: list[Gaps], to_others: list[Gaps]) -> Finding:
        logprobs, experts = (np.concatenate(column) for column in zip(*gaps, strict=True))
        mean, other = float(logprobs.mean()), float(np.concatenate([gap.logprobs for gap in to_others]).mean())
        equal, limits, problem = float(experts.mean()) if len(experts) else None, self._limits, None
        if not mean <= limits.gap:
            problem = (
                f"the logprobs differ from transformers' by {mean:.2g} on average, and the limit is {limits.gap:g}"
            )
        elif other < mean:
            problem = "the logprobs are closer to those of other weights than to those of the version that they name"
        elif equal is not None and equal < limits.experts:
            problem = f"only {equal:.1%} of the experts are transformers', and the limit is {limits.experts:.1%}"
        return Finding(
            tokens=len(logprobs),
            mean_gap=mean,
            largest_gap=float(logprobs.max()),
            gap_to_other_weights=other,
            equal_experts=equal,
            problem=problem,
        )


def _completed(results: list[Result]) -> list[Result]:
    for result in results:
        if result.error is not None:
            raise RollqError(f"a job ended with {result.error.code}: {result.error.message}")
    return results


@contextlib.contextmanager
def _adapted(base: Any, layers: list[str]) -> Iterator[Any]:
    import peft

    # The adapter is large enough to stand out from the noise of half precision.
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=4, lora_alpha=4, target_modules=layers, init_lora_weights=False)
    )
    try:
        yield model.eval()
    finally:
        model.unload()
