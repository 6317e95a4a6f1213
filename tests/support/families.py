"""Tiny random models of many families, each saved as its authors put theirs on the Hub."""

import copy
import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.core_model_loading import Chunk, Transpose, WeightConverter

from tests.support.models import EOS, VOCABULARY, save_model

TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 1024,
    "initializer_range": 0.08,
    "eos_token_id": EOS,
    "bos_token_id": None,
    "pad_token_id": None,
}
QWEN_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
LOCAL_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
GROUPED_EXPERTS = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 96,
    "n_group": 2,
    "topk_group": 1,
    "n_shared_experts": 1,
}
LATENT_ATTENTION = {
    "q_lora_rank": 64,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    # The Hub's configs have these, which vLLM reads and transformers does not write.
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 10_000.0,
        "factor": 4.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    }
    | {"original_max_position_embeddings": 256},
}
IMAGE_TOKENS = {"image_token_id": 300, "video_token_id": 301, "vision_start_token_id": 302, "vision_end_token_id": 303}
QWEN_VISION = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 1, "out_hidden_size": 128}
QWEN3_VISION = QWEN_VISION | {"num_position_embeddings": 16, "deepstack_visual_indexes": []}
LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 64, "n_groups": 1, "ssm_state_size": 16, "chunk_size": 32}


def _rope(sections, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 10_000.0, "mrope_section": sections} | more}


def _vision(text, vision):
    return {"text_config": TEXT | text, "vision_config": vision} | IMAGE_TOKENS


FAMILIES = {
    "llama": ("LlamaForCausalLM", TEXT),
    "qwen3": ("Qwen3ForCausalLM", TEXT | {"tie_word_embeddings": True}),
    "qwen3-moe": ("Qwen3MoeForCausalLM", TEXT | QWEN_EXPERTS),
    "mixtral": ("MixtralForCausalLM", TEXT | LOCAL_EXPERTS),
    "deepseek-v3": ("DeepseekV3ForCausalLM", TEXT | GROUPED_EXPERTS | LATENT_ATTENTION | {"first_k_dense_replace": 1}),
    "glm4-moe": ("Glm4MoeForCausalLM", TEXT | GROUPED_EXPERTS | {"first_k_dense_replace": 1}),
    "granite-moe": ("GraniteMoeForCausalLM", TEXT | LOCAL_EXPERTS | {"tie_word_embeddings": True}),
    "gpt-oss": (
        "GptOssForCausalLM",
        TEXT | LOCAL_EXPERTS | {"sliding_window": 128, "max_position_embeddings": 131_072},
    ),
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        {
            "text_config": TEXT | {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"]},
            "vision_config": {
                "hidden_size": 64,
                "intermediate_size": 64,
                "num_hidden_layers": 1,
                "num_attention_heads": 1,
                "image_size": 28,
                "patch_size": 14,
                "vision_use_head": False,
            },
            "mm_tokens_per_image": 4,
            "image_token_index": 300,
            "boi_token_index": 302,
            "eoi_token_index": 303,
        },
    ),
    "qwen2.5-vl": (
        "Qwen2_5_VLForConditionalGeneration",
        _vision(_rope([8, 12, 12]), QWEN_VISION | {"fullatt_block_indexes": [0]}),
    ),
    "qwen3.5": (
        "Qwen3_5ForConditionalGeneration",
        _vision(LINEAR_ATTENTION | _rope([2, 3, 3], mrope_interleaved=True, partial_rotary_factor=0.25), QWEN3_VISION),
    ),
    "nemotron-h": (
        "NemotronHForCausalLM",
        {name: value for name, value in TEXT.items() if name != "num_hidden_layers"}
        | MAMBA
        | {"hybrid_override_pattern": "M*-"},
    ),
    "minimax-m2": (
        "MiniMaxM2ForCausalLM",
        TEXT | LOCAL_EXPERTS | {"rotary_dim": 64, "scoring_func": "sigmoid", "use_routing_bias": True},
    ),
    "qwen3-vl-moe": (
        "Qwen3VLMoeForConditionalGeneration",
        _vision(QWEN_EXPERTS | {"norm_topk_prob": True} | _rope([12, 10, 10], mrope_interleaved=True), QWEN3_VISION),
    ),
    "gpt2": (
        "GPT2LMHeadModel",
        {"vocab_size": VOCABULARY, "n_embd": 128, "n_layer": 2, "n_head": 2, "initializer_range": 0.08}
        | {"eos_token_id": EOS, "bos_token_id": EOS},
    ),
}


def make_family(family, seed, **text):
    """No tensor is left at its constant initial value, so a load that misses one shows."""
    name, settings = copy.deepcopy(FAMILIES[family])
    settings.get("text_config", settings).update(text)
    model_class = getattr(transformers, name)
    torch.manual_seed(seed)
    model = model_class._from_config(model_class.config_class(**settings), dtype=torch.float32)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point() and tensor.min() == tensor.max():
            tensor += 0.05 * torch.randn_like(tensor)
    return model.eval()


def stored_otherwise(model):
    """As if this Llama had been loaded from a checkpoint with a transposed matrix and two fused ones in each layer."""
    fused = ["gate_proj.weight", "up_proj.weight"]
    model._weight_conversions = [
        WeightConverter("k_proj.turned", "k_proj.weight", [Transpose(0, 1)]),
        WeightConverter("both.weight", fused, [Chunk(0)]),
    ]
    return model


def _store_the_head(tensors):
    return tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}


def _transpose_experts(tensors):
    """`save_pretrained` writes them as they are in memory, and the Hub has them the other way round."""
    is_in_memory = {name: t.ndim == 3 and t.shape[1 if "down" in name else 2] == 128 for name, t in tensors.items()}
    return {name: t.transpose(1, 2).contiguous() if is_in_memory[name] else t for name, t in tensors.items()}


def _nest_the_vision_model(tensors):
    return {
        name if "vision_model" in name else name.replace("vision_tower.", "vision_tower.vision_model."): tensor
        for name, tensor in tensors.items()
    }


def _drop_the_prefix_and_add_masks(tensors):
    masks = {f"h.{layer}.attn.bias": torch.ones(1, 1, 8, 8).tril() for layer in range(2)}
    return {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()} | masks


AS_ON_THE_HUB = {
    "qwen3": _store_the_head,
    "qwen3-vl-moe": _transpose_experts,
    "gemma3": _nest_the_vision_model,
    "gpt2": _drop_the_prefix_and_add_masks,
    "deepseek-v3": lambda tensors: tensors | {"model.layers.2.enorm.weight": torch.ones(128)},
    "qwen3.5": lambda tensors: tensors | {"mtp.norm.weight": torch.ones(128)},
}


QWEN_PROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "size": {"shortest_edge": 64 * 64, "longest_edge": 128 * 128},
}
QWEN3_PROCESSOR = QWEN_PROCESSOR | {"processor_class": "Qwen3VLProcessor", "patch_size": 16}
PROCESSORS = {
    "gemma3": {
        "processor_class": "Gemma3Processor",
        "image_processor_type": "Gemma3ImageProcessor",
        "size": {"height": 28, "width": 28},
    },
    "qwen2.5-vl": QWEN_PROCESSOR | {"processor_class": "Qwen2_5_VLProcessor"},
    "qwen3.5": QWEN3_PROCESSOR,
    "qwen3-vl-moe": QWEN3_PROCESSOR,
}


_VISION_TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>"
    "{% if message.content is string %}{{ message.content }}{% elif message.content %}"
    "{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}IMAGE{% endif %}{% endfor %}{% endif %}"
    "{% for call in message.tool_calls or [] %}<call>{{ call.function.name }}{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def _save_processor(settings, folder):
    """With a processor, vLLM builds and loads the image encoder too."""
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    marks = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
    marks |= {"boi_token": "<|vision_start|>", "eoi_token": "<|vision_end|>"}
    words = (folder / "tokenizer.json").read_text()
    # Gemma's processor looks up runs of line breaks.
    for id, mark in enumerate([*marks.values(), *(r"\n" * count for count in range(1, 5))], 300):
        words = words.replace(f"<word{id}>", mark)
    (folder / "tokenizer.json").write_text(words)
    transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=marks).save_pretrained(folder)
    is_gemma = settings["processor_class"] == "Gemma3Processor"
    image = "<|vision_start|>" if is_gemma else "<|vision_start|><|image_pad|><|vision_end|>"
    (folder / "chat_template.jinja").write_text(_VISION_TEMPLATE.replace("IMAGE", image))
    if is_gemma:
        (folder / "processor_config.json").write_text(json.dumps({"image_seq_length": 4}))


def save_as_on_the_hub(family, model, folder):
    save_model(model, folder)
    file = folder / "model.safetensors"
    save_file(AS_ON_THE_HUB.get(family, dict)(load_file(file)), file, {"format": "pt"})
    if family in PROCESSORS:
        _save_processor(PROCESSORS[family], folder)
    if family == "deepseek-v3":
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))
    return folder
