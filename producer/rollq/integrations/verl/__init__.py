"""verl's token-in, token-out `generate`, written against verl 0.9.1. plugin.py makes it one of verl's backends."""

import logging
from typing import Any

import numpy as np

from rollq.episodes.rows import rollouts_of
from rollq.integrations import PortableClient, for_torch, sampling_from, session_name
from rollq_schemas.errors import InvalidJob
from rollq_schemas.jobs import Job, Sampling, Scoring
from rollq_schemas.results import Result, Rollout

__all__ = ["ServerClient"]

log = logging.getLogger("rollq")


class ServerClient:
    """Stands where agent loops take an `LLMServerClient`.

    `config` is verl's rollout config, of which verl's own server reads settings that no call carries. The lengths
    default to its. `experts` returns routes for router replay. `timeout` bounds each call.
    """

    def __init__(
        self,
        url: str | None = None,
        queue: str | None = None,
        *,
        config: Any = None,
        prompt_length: int | None = None,
        response_length: int | None = None,
        experts: bool = False,
        timeout: float = 1800,
    ) -> None:
        self._client = PortableClient(url, queue, timeout)
        if config is None and None in (prompt_length, response_length):
            raise TypeError("pass config=config.actor_rollout_ref.rollout, or both prompt_length and response_length")
        if config is None:
            log.warning("without `config`, verl's ignore_eos, repetition_penalty and full_determinism are not applied")
        self._response_length: int = response_length or config.response_length
        self._length: int = (prompt_length or config.prompt_length) + self._response_length
        self._context: int | None = getattr(config, "max_model_len", None)
        self._experts = experts
        self._defaults = {name: getattr(config, name, None) for name in ("ignore_eos", "repetition_penalty")}
        self._seed = config.seed if getattr(config, "full_determinism", False) else None

    async def generate(
        self,
        request_id: str,
        *,
        prompt_ids: list[int],
        sampling_params: dict[str, Any],
        priority: int = 0,
        image_data: list[Any] | None = None,
        mm_processor_kwargs: dict[str, Any] | None = None,
        **media: Any,
    ) -> Any:
        """A `TokenOutput`. Calls with one `request_id` are turns of one session."""
        from verl.workers.rollout.replica import TokenOutput

        if given := [name for name, value in media.items() if value]:
            raise InvalidJob(f"rollq takes token ids and images, not {', '.join(given)}; use verl's own server")
        shown: dict[str, Any] = {"prompt": prompt_ids, "priority": int(priority)}
        if image_data:
            shown |= {"images": image_data, "mm_processor_kwargs": mm_processor_kwargs or None}
        if (top_k := sampling_params.get("prompt_logprobs")) is not None and sampling_params.get("max_tokens") == 1:
            # This is how verl asks a teacher. It never reads the one new token.
            scoring = Scoring(spans=[(1, len(prompt_ids))], top_k=top_k)
            scored = await self._result_of(
                Job(**shown, scoring=scoring, sampling=Sampling(max_tokens=1), experts=False)
            )
            return TokenOutput(token_ids=[], extra_fields=_prompt_scores(*rollouts_of(scored)))
        sampling = self._sampling(request_id, len(prompt_ids), sampling_params)
        result = await self._result_of(
            Job(**shown, sampling=sampling, session=session_name(request_id), experts=self._experts)
        )
        (rollout,) = rollouts_of(result)
        steps = [span.version for span in rollout.versions] if result.adapter is None else [result.adapter_version]
        return TokenOutput(
            token_ids=rollout.token_ids.tolist(),
            log_probs=rollout.logprobs.tolist() if sampling_params.get("logprobs") else None,
            routed_experts=None if rollout.experts is None else for_torch(rollout.experts),
            stop_reason="completed",
            extra_fields={
                # verl's asynchronous client takes both bounds from this one, so it must not hide any staleness.
                "global_steps": steps[0],
                "min_global_steps": steps[0],
                "max_global_steps": steps[-1],
                "num_cached_tokens": rollout.cached_tokens,
            },
        )

    async def close(self) -> None:
        await self._client.close()

    async def _result_of(self, job: Job) -> Result:
        return (await self._client.run([job]))[0]

    def _sampling(self, request_id: str, prompt_length: int, given: dict[str, Any]) -> Sampling:
        params = self._defaults | given | {"logprobs": None}
        if params.get("prompt_logprobs") is not None:
            raise InvalidJob("prompt logprobs come only with max_tokens=1, as verl asks its teachers for them")
        if self._seed is not None:
            # verl gives all calls one seed, under which a group's samples differ only if they meet other replicas.
            params.setdefault("seed", int(session_name((self._seed, request_id, prompt_length))[:15], 16))
        # Longer responses would not fit verl's tensors.
        room = min(self._response_length, self._length - prompt_length)
        limit: Any = params.setdefault("max_tokens", params.pop("max_new_tokens", max(1, room)))
        if self._context and limit:
            params["max_tokens"] = max(1, min(limit, self._context - prompt_length))
        return sampling_from(params)


def _prompt_scores(scored: Rollout) -> dict[str, Any]:
    """Row i is for the token that follows position i, so the last row holds only zeros."""
    top = scored.top_logprobs
    ids, logprobs = (top.token_ids, top.logprobs) if top else (scored.token_ids[:, None], scored.logprobs[:, None])
    return {"prompt_ids": np.pad(ids, ((0, 1), (0, 0))), "prompt_logprobs": np.pad(logprobs, ((0, 1), (0, 0)))}
