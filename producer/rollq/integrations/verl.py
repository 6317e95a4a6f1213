"""verl's token-in, token-out `generate`, written against verl 0.9.1."""

from typing import Any

from rollq.integrations._shared import PortableClient, for_torch, sampling_from, session_name
from rollq.training.trajectory import rollouts_of
from rollq_schemas.errors import InvalidJob
from rollq_schemas.jobs import Job

__all__ = ["ServerClient"]


class ServerClient:
    """Stands where agent loops take an `LLMServerClient`. The lengths are those of verl's rollout config.

    `experts` returns routes for router replay. `timeout` bounds each call.
    """

    def __init__(
        self,
        url: str | None = None,
        queue: str | None = None,
        *,
        prompt_length: int,
        response_length: int,
        experts: bool = False,
        timeout: float = 1800,
    ) -> None:
        self._client = PortableClient(url, queue, timeout)
        self._prompt_length, self._response_length, self._experts = prompt_length, response_length, experts

    async def generate(
        self,
        request_id: str,
        *,
        prompt_ids: list[int],
        sampling_params: dict[str, Any],
        priority: int = 0,
        **media: Any,
    ) -> Any:
        """A `TokenOutput`. Calls with one `request_id` are turns of one session."""
        from verl.workers.rollout.replica import TokenOutput

        if given := [name for name, value in media.items() if value]:
            raise InvalidJob(
                f"this adapter takes token ids only, not {', '.join(given)}; use verl's own server for these"
            )
        params = dict(sampling_params)
        if params.get("prompt_logprobs") is not None:
            raise InvalidJob("this adapter returns no prompt logprobs; score with Client.generate instead")
        wants_logprobs = params.pop("logprobs", False)
        # Longer responses would not fit verl's tensors.
        room = min(self._response_length, self._prompt_length + self._response_length - len(prompt_ids))
        params.setdefault("max_tokens", params.pop("max_new_tokens", max(1, room)))
        job = Job(
            prompt=prompt_ids,
            sampling=sampling_from(params),
            session=session_name(request_id),
            priority=int(priority),
            experts=self._experts,
        )
        (result,) = await self._client.run([job])
        (rollout,) = rollouts_of(result)
        oldest, newest = rollout.versions[0].version, rollout.versions[-1].version
        return TokenOutput(
            token_ids=rollout.token_ids.tolist(),
            log_probs=rollout.logprobs.tolist() if wants_logprobs else None,
            routed_experts=None if rollout.experts is None else for_torch(rollout.experts),
            stop_reason="completed",
            extra_fields={
                "global_steps": newest,
                "min_global_steps": oldest,
                "max_global_steps": newest,
                "num_cached_tokens": rollout.cached_tokens,
            },
        )

    async def close(self) -> None:
        await self._client.close()
