"""Models of a little over 1 GB in bfloat16, and a step that changes 1% of their values, as RL does."""

import torch
import transformers

from benchmarks.harness import sized
from tests.support.models import EOS, VOCABULARY

_SHARED = {"vocab_size": VOCABULARY, "head_dim": 64, "max_position_embeddings": 4096, "eos_token_id": EOS}
# A prime, so that no two rows of a matrix get the same values.
_RANDOM_VALUES = 4_194_301


def large_model(kind="moe", dtype=torch.bfloat16, device="cpu"):
    """`moe` has the 48 layers, 128 experts and 18,867 stored tensors of Qwen3-30B-A3B, with small widths."""
    if kind == "moe":
        config = transformers.Qwen3MoeConfig(
            **_SHARED,
            hidden_size=256,
            num_attention_heads=4,
            num_key_value_heads=2,
            num_hidden_layers=sized(48, 2),
            num_experts=sized(128, 8),
            num_experts_per_tok=sized(8, 2),
            moe_intermediate_size=128,
        )
    else:
        config = transformers.Qwen3Config(
            **_SHARED,
            hidden_size=sized(1280, 128),
            intermediate_size=sized(4096, 256),
            num_attention_heads=sized(20, 2),
            num_key_value_heads=sized(4, 2),
            num_hidden_layers=sized(28, 2),
        )
    with torch.device(device), transformers.initialization.no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    # Drawing every value would take longer than the benchmarks, so each tensor takes its own from one pool.
    chance = torch.Generator().manual_seed(0)
    pool = (0.02 * torch.randn(2 * _RANDOM_VALUES, generator=chance)).to(device, dtype)
    for parameter in model.parameters():
        for part in parameter.detach().view(-1).split(_RANDOM_VALUES):
            start = int(torch.randint(_RANDOM_VALUES, (), generator=chance))
            part.copy_(pool[start : start + len(part)] + (parameter.ndim == 1))
    return model.eval()


def change_values(model, seed, share=0.01):
    """Move `share` of the values, at random places, to a neighbour in bfloat16. Returns how many it moved."""
    chance, moved = torch.Generator().manual_seed(seed), 0
    for parameter in model.parameters():
        bits = parameter.detach().view(-1).view(torch.int16 if parameter.itemsize == 2 else torch.int32)
        gaps = torch.empty(int(2 * share * len(bits)) + 16).geometric_(share, generator=chance)
        places = gaps.long().cumsum(0) - 1
        places = places[places < len(bits)].to(bits.device)
        bits[places] ^= 1 << 8 * (parameter.itemsize - 2)
        moved += len(places)
    return moved
