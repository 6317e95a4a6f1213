"""Small random models, and transformers as the judge of what a rollout should hold."""

import copy

import numpy as np
import peft
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCABULARY = 320
EOS = 256
TOLERANCE = 1e-4

_TEMPLATE = (
    "{% if show_all %}{{ tools | tojson }}{{ messages | map('dictsort') | list | tojson }}{% endif %}"
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}{% for call in message.tool_calls or [] %}"
    '<tool_call> {"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}} </tool_call>'
    "{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def make_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({symbol: id for id, symbol in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<|end|>"])
    core.add_tokens([*(f"<word{id}>" for id in range(EOS + 1, VOCABULARY - 2)), "<think>", "</think>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|end|>", pad_token="<|end|>", chat_template=_TEMPLATE
    )


def make_model(kind, seed):
    """`dense` ties its embeddings. `moe` has a dense layer between two routed ones."""
    shared = {
        "vocab_size": VOCABULARY,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "max_position_embeddings": 4096,
        "initializer_range": 0.08,
        "eos_token_id": EOS,
        "dtype": "float32",
    }
    torch.manual_seed(seed)
    if kind == "dense":
        config = transformers.Qwen3Config(**shared, num_hidden_layers=2, tie_word_embeddings=True)
    else:
        experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "mlp_only_layers": [1]}
        config = transformers.Qwen3MoeConfig(**shared, **experts, num_hidden_layers=3)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def save_model(model, folder, **options):
    model.save_pretrained(folder, **options)
    make_tokenizer().save_pretrained(folder)
    return folder


def long_prompt(seed, length=300):
    return np.random.default_rng(seed).integers(0, EOS, length)


def forward(model, tokens):
    """Logits for every position, and router logits for every routed layer."""
    routed = {"output_router_logits": True} if hasattr(model.config, "num_experts_per_tok") else {}
    with torch.no_grad():
        output = model(input_ids=torch.tensor(np.array(tokens, np.int64))[None], **routed)
    return output.logits[0].double(), getattr(output, "router_logits", None)


def output_logits(model, result, rollout):
    return forward(model, [*result.prompt_ids, *rollout.token_ids])[0][len(result.prompt_ids) - 1 : -1]


def chosen(logits, rollout):
    return logits.log_softmax(-1)[np.arange(len(logits)), rollout.token_ids.astype(np.int64)].numpy()


def assert_matches(result, by_version, process=lambda logits, rollout: logits):
    """Each span's logprobs and expert rows are those of its version, over the whole prefix."""
    assert result.status == "done", result.error
    prompt = len(result.prompt_ids)
    for rollout in result.rollouts:
        assert rollout.versions[-1].end == len(rollout.token_ids) > 0
        for span in rollout.versions:
            logits, routers = forward(by_version[span.version], [*result.prompt_ids, *rollout.token_ids])
            expected = chosen(process(logits[prompt - 1 : -1], rollout), rollout)
            gap = np.abs(expected - rollout.logprobs)[span.start : span.end].max()
            assert gap < TOLERANCE, f"{span}: logprobs are off by {gap}"
            if routers:
                rows = slice(prompt + span.start - 1 if span.start else 0, prompt + span.end - 1)
                _assert_routing(result, rollout, routers, rows)


def assert_rows_match(model, batch, temperature=1.0, tolerance=TOLERANCE):
    """Each row of a right-padded batch has the logprobs and experts of one forward pass over that row."""
    for row, length in enumerate(batch.attention_mask.sum(1)):
        tokens, sampled = batch.input_ids[row, :length], batch.loss_mask[row, 1:length]
        logits, routers = forward(model, tokens)
        expected = (logits[:-1] / temperature).log_softmax(-1)[np.arange(length - 1), tokens[1:]].numpy()
        gap = np.abs(expected - batch.logprobs[row, 1:length])[sampled].max()
        assert gap < tolerance, f"row {row}: logprobs are off by {gap}"
        dense = getattr(model.config, "mlp_only_layers", ())
        layers = [layer for layer in range(model.config.get_text_config().num_hidden_layers) if layer not in dense]
        for layer, router in zip(layers, routers, strict=True) if routers else ():
            assert batch.experts_mask[row].sum() == length - 1
            _assert_chosen(router[:-1], batch.experts[row, : length - 1, layer])


def _assert_chosen(router, experts):
    best = router.topk(3)
    differs = (np.sort(best.indices[:, :2].numpy()) != np.sort(experts)).any(axis=1)
    # Only a tie within rounding may fall the other way.
    assert ((best.values[:, 1] - best.values[:, 2]).numpy()[differs] < 1e-5).all()


def _assert_routing(result, rollout, routers, rows):
    assert result.moe_layers == [0, 2]
    assert rollout.experts.shape == (len(result.prompt_ids) + len(rollout.token_ids) - 1, 3, 2)
    assert not rollout.experts[:, 1].any()
    for layer, router in zip(result.moe_layers, routers, strict=True):
        _assert_chosen(router[rows], rollout.experts[rows, layer])


def penalised(logits, prompt, rollout, repetition, presence, frequency):
    logits, counts = logits.clone(), torch.zeros(VOCABULARY, dtype=logits.dtype)
    for position, token in enumerate(rollout.token_ids):
        seen, row = counts > 0, logits[position]
        seen[torch.tensor(np.array(prompt, np.int64))] = True
        row[seen] = torch.where(row[seen] > 0, row[seen] / repetition, row[seen] * repetition)
        row -= frequency * counts + presence * (counts > 0)
        counts[int(token)] += 1
    return logits


def adapted(model, seed, **options):
    torch.manual_seed(seed)
    modules = ["q_proj", "v_proj", "up_proj", "down_proj"]
    config = peft.LoraConfig(**{"r": 8, "target_modules": modules, "init_lora_weights": False} | options)
    return peft.get_peft_model(copy.deepcopy(model), config).eval()
