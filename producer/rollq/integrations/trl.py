"""A `rollout_func` for TRL's `GRPOTrainer`, written against TRL 1.21."""

import itertools
import logging
import weakref
from typing import Any

from rollq.client.sync import SyncClient
from rollq.client.weight_calls import Location
from rollq.episodes.rows import rollouts_of
from rollq.integrations import sampling_from
from rollq.weights.models import unwrap
from rollq.weights.saving import location
from rollq_schemas.control import NEEDS_MERGING
from rollq_schemas.errors import ControlError, InvalidJob
from rollq_schemas.jobs import Job, Sampling
from rollq_schemas.results import Result

__all__ = ["RolloutFunc"]

log = logging.getLogger("rollq")

_ADAPTER = "trl"


class RolloutFunc:
    """Samples on the fleet, after publishing the trainer's weights under `folder` if it has stepped.

    A peft model is published as the adapter `trl` or, if the workers cannot serve that, as merged weights.
    With `delta`, full or merged weights go as deltas. `timeout` bounds each weight update and each batch.
    """

    def __init__(self, client: SyncClient, folder: Location, *, delta: bool = False, timeout: float = 1800) -> None:
        if not isinstance(client, SyncClient):
            raise TypeError("TRL's loop blocks, so RolloutFunc takes a SyncClient")
        self._client, self._folder, self._delta, self._timeout = client, folder, delta, timeout
        self._published_at: object = None
        self._adapter: str | None = _ADAPTER
        self._version: int | None = None
        self._adapter_version: int | None = None

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, list[Any]]:
        # This is the trainer's own method, so that templates and tools are rendered as it would render them.
        prompt_ids, images, *_ = trainer._tokenize_prompts(prompts)
        if images:
            raise InvalidJob("this adapter takes no images; train this model with TRL's own generation")
        sampling = _sampling(trainer)
        # The weights also change without a step: a trainer may load its best checkpoint when the training ends.
        if (now := (weakref.ref(trainer), trainer.state.global_step, trainer.is_in_train)) != self._published_at:
            self._publish(trainer)
            self._published_at = now
        # TRL repeats each prompt. The repeats become one job, so that they share a prefill.
        jobs = [
            Job(prompt=ids, n=len(list(repeats)), sampling=sampling, adapter=self._adapter, experts=False)
            for ids, repeats in itertools.groupby(prompt_ids)
        ]
        results = self._client._run_or_cancel(jobs, self._timeout)
        rollouts = [rollout for result in results for rollout in rollouts_of(result)]
        for result in results:
            self._check_weights(result)
        output = {
            "prompt_ids": prompt_ids,
            "completion_ids": [rollout.token_ids.tolist() for rollout in rollouts],
            "logprobs": [rollout.logprobs.tolist() for rollout in rollouts],
        }
        if sampling.structured_outputs is not None:
            # TRL leaves the zeros out of its loss.
            output["env_mask"] = [
                [1] * rollout.token_count if rollout.forced is None else (~rollout.forced).astype(int).tolist()
                for rollout in rollouts
            ]
        return output

    def _check_weights(self, result: Result) -> None:
        """TRL takes every rollout for one of its own policy, so one from other weights must not reach it."""
        versions = {span.version for rollout in result.rollouts for span in rollout.versions}
        if versions - {self._version} or result.adapter_version != self._adapter_version:
            what = "base weights" if versions - {self._version} else f"adapter {_ADAPTER!r}"
            raise ControlError(
                f"another client has replaced the {what} of this trainer; give each trainer a queue of its own"
            )

    def _publish(self, trainer: Any) -> None:
        from accelerate.utils import broadcast_object_list

        accelerator = trainer.accelerator
        # Every rank takes part, because sharded weights are gathered here.
        state = accelerator.get_state_dict(trainer.model_wrapped)
        if accelerator.is_main_process:
            self._publish_gathered(unwrap(trainer.model), state)
        published = [self._adapter, self._version, self._adapter_version]
        self._adapter, self._version, self._adapter_version = broadcast_object_list(published)

    def _publish_gathered(self, model: Any, state: Any) -> None:
        from rollq.weights.export import Export, beyond_one_adapter

        def publish(adapter: str | None) -> None:
            delta = self._delta and adapter is None
            # TRL may add an end token to this file, which workers would refuse. Each job carries those tokens itself.
            without = ["generation_config.json"]
            export = Export(model, as_adapter=adapter is not None, state=state, without=without)
            version = self._client.publish_model(
                export, self._folder, adapter=adapter, delta=delta, timeout=self._timeout
            )
            if adapter is None:
                self._version = version
            elif self._version is None:
                # An adapter is trained on one base model, so the version that it began on must stay.
                self._version = self._client.status().version
            self._adapter, self._adapter_version = adapter, None if adapter is None else version

        if self._adapter is not None and hasattr(model, "peft_config"):
            status, folder = self._client.status(), location(self._folder)
            reason = beyond_one_adapter(model)
            if any(source.rpartition("/")[0] == folder for worker in status.workers for source in worker.sources):
                reason = "the workers' base weights are those that an earlier run published"
            try:
                if reason is None:
                    return publish(_ADAPTER)
            except ControlError as error:
                if error.code != NEEDS_MERGING or self._client.status().adapters != status.adapters:
                    raise
                reason = str(error)
            if others := status.adapters.keys() - {_ADAPTER}:
                raise ControlError(
                    f"the model cannot be served as an adapter ({reason}), and merged weights would change the base "
                    f"model of the adapter {min(others)!r}; train on a queue of its own"
                )
            log.warning("publishing merged weights, because the model cannot be served as an adapter: %s", reason)
        return publish(None)


def _sampling(trainer: Any) -> Sampling:
    args = trainer.args
    settings = {name: getattr(args, name) for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")}
    settings |= {"max_tokens": args.max_completion_length, "stop_token_ids": trainer.eos_token_ids}
    settings |= args.generation_kwargs or {}
    if args.vllm_structured_outputs_regex is not None:
        settings["structured_outputs"] = {"regex": args.vllm_structured_outputs_regex}
    if trainer.tools and settings.get("structured_outputs") is not None:
        raise InvalidJob("with tools, TRL would train on the tokens that a grammar forces; drop the one or the other")
    return sampling_from(settings)
