"""A `rollout_func` for TRL's `GRPOTrainer`, written against TRL 1.20."""

import itertools
from pathlib import Path
from typing import Any

from rollq.integrations._shared import sampling_from
from rollq.sync import SyncClient
from rollq.trajectory import rollouts_of
from rollq.weights.calls import Location
from rollq_schemas.errors import InvalidJob
from rollq_schemas.jobs import Job, Sampling

__all__ = ["RolloutFunc"]

_ADAPTER = "trl"


class RolloutFunc:
    """Samples on the fleet, after publishing the trainer's weights under `folder` if it has stepped.

    A peft model is published as the adapter `trl`. `timeout` bounds each publication and each batch.
    """

    def __init__(self, client: SyncClient, folder: Location, *, timeout: float = 1800) -> None:
        if not isinstance(client, SyncClient):
            raise TypeError("TRL's loop blocks, so RolloutFunc takes a SyncClient")
        self._client, self._folder, self._timeout = client, folder, timeout
        self._published_step: int | None = None

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, list[Any]]:
        # The trainer's own method, so that templates and tools are rendered as it would render them.
        prompt_ids, images, _ = trainer._tokenize_prompts(prompts)
        if images:
            raise InvalidJob("this adapter takes no images; train this model with TRL's own generation")
        sampling = _sampling(trainer)
        model = trainer.accelerator.unwrap_model(trainer.model)
        adapter = _ADAPTER if hasattr(model, "peft_config") else None
        if trainer.state.global_step != self._published_step:
            self._publish(trainer, model, adapter)
        # TRL repeats each prompt. As one job, the repeats share a prefill.
        jobs = [
            Job(prompt=ids, n=len(list(repeats)), sampling=sampling, adapter=adapter, experts=False)
            for ids, repeats in itertools.groupby(prompt_ids)
        ]
        results = self._client.submit(jobs).results(self._timeout)
        rollouts = [rollout for result in results for rollout in rollouts_of(result)]
        return {
            "prompt_ids": prompt_ids,
            "completion_ids": [rollout.token_ids.tolist() for rollout in rollouts],
            "logprobs": [rollout.logprobs.tolist() for rollout in rollouts],
        }

    def _publish(self, trainer: Any, model: Any, adapter: str | None) -> None:
        accelerator = trainer.accelerator
        # Every rank takes part, because sharded weights are gathered here.
        weights = _Gathered(model, accelerator.get_state_dict(trainer.model_wrapped))
        if accelerator.is_main_process:
            self._client.publish_model(weights, self._folder, adapter=adapter, timeout=self._timeout)
        accelerator.wait_for_everyone()
        self._published_step = trainer.state.global_step


class _Gathered:
    def __init__(self, model: Any, state_dict: Any) -> None:
        self._model, self._state_dict = model, state_dict

    def save_pretrained(self, folder: Path) -> None:
        self._model.save_pretrained(folder, state_dict=self._state_dict)


def _sampling(trainer: Any) -> Sampling:
    args = trainer.args
    settings = {name: getattr(args, name) for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")}
    settings |= {"max_tokens": args.max_completion_length, "stop_token_ids": trainer.eos_token_ids}
    return sampling_from(settings | (args.generation_kwargs or {}))
