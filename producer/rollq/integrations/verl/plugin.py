"""The rollout backend `rollq`. verl imports this module through its `verl.plugins` entry points."""

import logging
import os
import time
from functools import partial
from typing import Any

import ray
import torch.distributed as dist
from verl.workers.config import DistillationTeacherModelConfig
from verl.workers.rollout.base import _ROLLOUT_REGISTRY, BaseRollout
from verl.workers.rollout.replica import RolloutReplica, RolloutReplicaRegistry

from rollq.integrations.verl.server import Publisher, Run, Server
from rollq.integrations.verl.settings import of_policy, of_teacher
from rollq_schemas.errors import RollqError

log = logging.getLogger("rollq")

# verl makes all replicas in its one driver, so they share this id.
_PUBLISHER = os.urandom(6).hex()
# Ray would let 1,000 calls wait at a time, and a fleet may be far larger than the trainer.
_MOST_CALLS = 100_000
# Ray passes an actor's log on to the user's terminal with a delay.
_LOG_SECONDS = 5


class Replica(RolloutReplica):  # type: ignore[misc]
    """It holds no GPU. `servers` stays empty, so verl never aborts the fleet's rollouts or puts it to sleep."""

    def __init__(self, replica_rank: int, config: Any, model_config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(replica_rank, config, model_config, *args, **kwargs)
        if self.is_reward_model:
            raise RollqError("rollq does not serve verl's reward models; set reward.reward_model.rollout.name=vllm")
        if self.is_teacher_model:
            self._settings = of_teacher(self.config, self.name_suffix.removeprefix("_"), model_config.path)
        else:
            self._settings = of_policy(config._get_root())
            # In separate_async mode, verl would broadcast the weights to engines of its own.
            config.checkpoint_engine.backend = "naive"

    async def launch_servers(self) -> None:
        self._server_address = name = f"rollq{self.name_suffix}:{self.replica_rank}"
        actor = ray.remote(Server).options(
            name=name, num_cpus=0, max_concurrency=_MOST_CALLS, max_restarts=-1, max_task_retries=-1
        )
        run = Run(os.environ.get("ROLLQ_REDIS"), self._settings, _PUBLISHER)
        # verl's own entry points run the driver as an actor. A user's script may not, and then gets only the errors.
        driver = here.current_actor if (here := ray.get_runtime_context()).get_actor_id() else None
        self._server_handle = actor.remote(run, partial(_end_run, driver))
        await self._server_handle.check_fleet.remote()
        if name == "rollq:0":
            log.warning(
                "rollq's workers generate the rollouts. Their own flags take the place of verl's settings for an "
                "engine's size and speed, such as tensor_model_parallel_size, gpu_memory_utilization and max_num_seqs"
            )

    async def init_standalone(self) -> None:
        await self.launch_servers()

    async def init_colocated(self, resource_pool: Any) -> None:
        await self.launch_servers()


class Rollout(BaseRollout):  # type: ignore[misc]
    """Each rank of the trainer hands its weights to one of these."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._publisher = Publisher(self.model_config, is_first_rank=dist.get_rank() == 0)

    async def update_weights(
        self, weights: Any, *, global_steps: int | None, peft_config: Any = None, base_sync_done: bool = True
    ) -> None:
        # Without a step, verl only restores engines that it has put to sleep for a reward model.
        if global_steps is not None:
            server = ray.get_actor("rollq:0")
            await self._publisher.publish(server, weights, global_steps, peft_config if base_sync_done else None)

    async def resume(self, tags: list[str]) -> None:
        """The workers have GPUs of their own, so there is no memory to take back."""

    async def release(self) -> None:
        """Nor is there any to free."""


def _end_run(driver: Any, message: str) -> None:
    """An error would not do, since verl's asynchronous modes replace failed rollouts for ever."""
    log.error("%s", message)
    if driver is not None:
        time.sleep(_LOG_SECONDS)
        ray.kill(driver)


def _check_top_k(teacher: Any, use_topk: bool, topk: int | None) -> None:
    """verl refuses a top-k loss for every engine that it does not know. rollq's scoring has no cap to raise."""
    _verls_check(teacher, use_topk and (teacher.inference.name != "rollq" or topk is None), topk)


_verls_check = DistillationTeacherModelConfig._validate_topk_logprobs
DistillationTeacherModelConfig._validate_topk_logprobs = _check_top_k
RolloutReplicaRegistry.register("rollq", lambda: Replica)
_ROLLOUT_REGISTRY["rollq", "async"] = f"{__name__}.Rollout"
