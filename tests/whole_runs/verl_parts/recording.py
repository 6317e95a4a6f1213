"""verl's own sampler, which also saves each batch as the trainer gets it."""

import pickle

import transfer_queue
from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer

FIELDS = ("input_ids", "response_mask", "rollout_log_probs", "routed_experts", "teacher_ids", "teacher_logprobs")


class Recording(ReplayBuffer):
    def sample(self, global_steps, partition_id, batch_size):
        batch, metrics = super().sample(global_steps, partition_id, batch_size)
        data = transfer_queue.kv_batch_get(keys=batch.keys, partition_id=partition_id)
        rows = [
            tag | {name: data[name][row].numpy() for name in FIELDS if name in data}
            for row, tag in enumerate(batch.tags)
        ]
        with open(f"{self.sampler_kwargs.folder}/{partition_id}{global_steps}.pickle", "wb") as file:
            pickle.dump(rows, file)
        return batch, metrics
