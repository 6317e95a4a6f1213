"""SkyRL's inference-engine interface, written against SkyRL 0.3.0."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NoReturn

from rollq.episodes.rows import rollouts_of
from rollq.integrations import PortableClient, for_torch, sampling_from, session_name
from rollq_schemas.control import WakeTag
from rollq_schemas.errors import InvalidJob
from rollq_schemas.jobs import Job

__all__ = ["InferenceEngine"]


class InferenceEngine:
    """Stands where generators take an `InferenceEngineInterface`. Weights are published with rollq's own calls.

    `experts` returns routes for router replay: as `lists` for SkyRL 0.3.0, as `arrays` for its later source.
    `timeout` bounds each call.
    """

    def __init__(
        self,
        url: str | None = None,
        queue: str | None = None,
        *,
        model_name: str,
        experts: Literal["lists", "arrays"] | None = None,
        timeout: float = 1800,
    ) -> None:
        if experts not in (None, "lists", "arrays"):
            raise ValueError(f"experts must be 'lists', 'arrays' or None, not {experts!r}")
        self.model_name = model_name
        self._client = PortableClient(url, queue, timeout)
        self._experts = experts

    async def generate(self, input_batch: Mapping[str, Any], model: str | None = None) -> dict[str, Any]:
        """An `InferenceEngineOutput`. A `model` other than `model_name` names a loaded adapter."""
        conversations, token_ids = input_batch.get("prompts"), input_batch.get("prompt_token_ids")
        if (conversations is None) == (token_ids is None):
            raise InvalidJob("give either prompts or prompt_token_ids")
        if input_batch.get("mm_features"):
            raise InvalidJob("this adapter takes no mm_features; use SkyRL's own engines for multimodal prompts")
        prompts = token_ids or conversations or []
        keys = input_batch.get("session_ids") or [None] * len(prompts)
        if len(keys) != len(prompts):
            raise InvalidJob(f"{len(keys)} session_ids came with {len(prompts)} prompts; give one for each")
        params = dict(input_batch.get("sampling_params") or {})
        wants_logprobs = params.pop("logprobs", None) is not None
        if params.get("prompt_logprobs") is not None:
            raise InvalidJob("this adapter returns no prompt logprobs; score with Client.generate instead")
        sampling = sampling_from(params | {"detokenize": True})
        # cache_salt is not passed on, because workers salt their caches with the id of the weights.
        jobs = [
            Job(
                prompt=prompt,
                sampling=sampling,
                session=None if key is None else session_name(key),
                adapter=None if model == self.model_name else model,
                experts=self._experts is not None,
            )
            for prompt, key in zip(prompts, keys, strict=True)
        ]
        results = await self._client.run(jobs)
        if any(result.images or result.other_media for result in results):
            raise InvalidJob("this adapter cannot return a chat's images; use SkyRL's own engines for such prompts")
        rollouts = [rollouts_of(result)[0] for result in results]
        arrays = [rollout.experts for rollout in rollouts if rollout.experts is not None]
        routes = [rows.tolist() if self._experts == "lists" else for_torch(rows) for rows in arrays]
        return {
            "responses": [rollout.text for rollout in rollouts],
            "response_ids": [rollout.token_ids.tolist() for rollout in rollouts],
            "stop_reasons": [rollout.finish_reason for rollout in rollouts],
            "response_logprobs": [rollout.logprobs.tolist() for rollout in rollouts] if wants_logprobs else None,
            "prompt_logprobs": None,
            "rollout_expert_indices": routes if self._experts else None,
        }

    async def pause_generation(self) -> None:
        await self._client.here.pause("freeze", timeout=self._client.timeout)

    async def resume_generation(self) -> None:
        await self._client.here.resume(timeout=self._client.timeout)

    async def sleep(self, level: Literal[1, 2] = 2) -> None:
        await self._client.here.sleep(level, timeout=self._client.timeout)

    async def wake_up(self, tags: Iterable[WakeTag] | None = None) -> None:
        await self._client.here.wake(tags, timeout=self._client.timeout)

    async def reset_prefix_cache(self, reset_running_requests: bool = False) -> None:
        """The flag changes nothing: a rollq update never leaves a running rollout on an old cache."""
        await self._client.here.reset_prefix_cache(timeout=self._client.timeout)

    async def finish_session(self, session_id: str) -> None:
        """A session reserves nothing on a worker, so there is nothing to release."""

    async def get_world_size(self) -> tuple[int, int]:
        workers = await self._client.here.wait_for_workers(timeout=self._client.timeout)
        sizes = [math.prod(worker.parallel.values()) for worker in workers]
        return sum(sizes), max(sizes)

    async def teardown(self) -> None:
        """Disconnect. The fleet serves on."""
        await self._client.close()

    def _no_http(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError("this adapter has no OpenAI endpoint; use a generator that calls generate()")

    def _no_transfer(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError(
            "SkyRL's weight transfer cannot reach rollq workers; call Client.send_weights or publish_model instead"
        )

    get_endpoint_url = chat_completion = render_chat_completion = completion = _no_http
    init_weight_update_communicator = update_named_weights = _no_transfer
