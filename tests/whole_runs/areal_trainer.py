"""A training script as AReaL's own examples have it, with a toy reward. It runs in AReaL's environment."""

import json
import sys
from pathlib import Path

from areal import PPOTrainer
from areal.api.cli_args import GRPOConfig, load_expr_config
from areal.workflow.rlvr import RLVRWorkflow
from datasets import Dataset


def share_of_low_tokens(prompt, completion, prompt_ids, completion_ids, **_):
    return sum(token < 128 for token in completion_ids) / len(completion_ids)


class Recorded(RLVRWorkflow):
    """It writes down each rollout as the trainer gets it."""

    def __init__(self, file, **options):
        super().__init__(**options)
        self._file = Path(file)

    async def arun_episode(self, engine, data):
        rollout = await super().arun_episode(engine, data)
        with self._file.open("a") as lines:
            print(json.dumps({name: values[0].tolist() for name, values in rollout.items()}), file=lines)
        return rollout


if __name__ == "__main__":
    config, _ = load_expr_config(sys.argv[1:], GRPOConfig)
    prompts = Dataset.from_list([{"messages": [{"role": "user", "content": f"Task {at}"}]} for at in range(64)])
    options = {"reward_fn": share_of_low_tokens, "gconfig": config.gconfig, "tokenizer": config.tokenizer_path}
    with PPOTrainer(config, train_dataset=prompts) as trainer:
        trainer.train(Recorded(f"{config.cluster.fileroot}/rollouts.jsonl", **options))
