"""TRL's AsyncGRPOTrainer with LoRA on a CPU. It is told a URL, and knows nothing of rollq.

Usage: async_trainer.py URL MODEL OUTPUT STEPS. It prints a line for each step.
"""

import itertools
import sys
import types

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import AsyncGRPOConfig, AsyncGRPOTrainer
from trl.trainer import async_grpo_trainer


def attention(query, key, value, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    """What FlashAttention's kernel for GPUs computes: each run of queries attends to the end of its run of keys."""
    outputs = []
    for (q0, q1), (k0, k1) in zip(
        *(itertools.pairwise(cuts.tolist()) for cuts in (cu_seqlens_q, cu_seqlens_k)), strict=True
    ):
        mask = torch.ones(q1 - q0, k1 - k0, dtype=torch.bool).tril((k1 - k0) - (q1 - q0))
        heads = (part.transpose(0, 1) for part in (query[q0:q1], key[k0:k1], value[k0:k1]))
        output = torch.nn.functional.scaled_dot_product_attention(*heads, mask, scale=softmax_scale, enable_gqa=True)
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)


def low_tokens(completion_ids, **_):
    """A random model puts about a fifth of its tokens there."""
    return [sum(token < 64 for token in ids) / len(ids) for ids in completion_ids]


class Report(TrainerCallback):
    def on_log(self, args, state, control, logs, **_):
        if "reward_trained" in logs:
            gap = logs["sampling/sampling_logp_difference/max"]
            print("step", state.global_step, "reward", logs["reward_trained"], "gap", gap, flush=True)


def main(url, model, output, steps):
    async_grpo_trainer._flash_attn = lambda *_: types.SimpleNamespace(flash_attn_varlen_func=attention)
    # The trainer asks for this only to report how much of a GPU it uses.
    torch.cuda.get_device_name = lambda _: "cpu"
    config = AsyncGRPOConfig(
        vllm_server_base_url=url,
        output_dir=output,
        max_steps=int(steps),
        learning_rate=1e-2,
        lr_scheduler_type="constant",
        num_generations=8,
        max_completion_length=8,
        max_staleness=2,
        token_budget=640,
        max_concurrent_rollouts=64,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        bf16=False,
        dtype="float32",
    )
    prompts = Dataset.from_list([{"prompt": [{"role": "user", "content": f"task {n}"}]} for n in range(64)])
    lora = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    AsyncGRPOTrainer(
        model=model, args=config, train_dataset=prompts, reward_funcs=low_tokens, peft_config=lora, callbacks=[Report()]
    ).train()


if __name__ == "__main__":
    main(*sys.argv[1:])
