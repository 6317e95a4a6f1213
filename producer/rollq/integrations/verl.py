"""verl's token-in, token-out `generate`, written against verl 0.9.1."""

import logging
from typing import Any

from rollq.episodes.rows import rollouts_of
from rollq.integrations import PortableClient, for_torch, sampling_from, session_name
from rollq_schemas.errors import InvalidJob
from rollq_schemas.jobs import Job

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
        self._prompt_length: int = prompt_length or config.prompt_length
        self._response_length: int = response_length or config.response_length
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
        **media: Any,
    ) -> Any:
        """A `TokenOutput`. Calls with one `request_id` are turns of one session."""
        from verl.workers.rollout.replica import TokenOutput

        if given := [name for name, value in media.items() if value]:
            raise InvalidJob(
                f"this adapter takes token ids only, not {', '.join(given)}; use verl's own server for these"
            )
        params = self._defaults | sampling_params
        if self._seed is not None:
            # verl gives all calls one seed, under which a group's samples differ only if they meet other replicas.
            params.setdefault("seed", int(session_name((self._seed, request_id, len(prompt_ids)))[:15], 16))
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
