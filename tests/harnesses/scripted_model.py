"""A tiny Qwen3 that follows a script, with Qwen3's own chat template and with logprobs that depend on its whole prompt.

A script maps cues to replies. A cue is a text that the prompt may hold, such as a tool's output, and the model gives
the reply of the last cue in the script that it finds. Before each reply it thinks a few random letters.

Each cue and each piece of a reply is one token. The first layer is set by hand to find the cue. The second is random,
and sways the choice of letters. The output layer forbids every token that does not fit the cue and the token before it.
"""

import itertools
import json
import math
from pydoc_data.topics import topics

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.support.templates import TEMPLATES

# It is shorter than the recipes tell the harnesses, so a few tool outputs overflow it.
_CONTEXT = 32768
_END = "<|im_end|>"
# A tokenizer would merge these, so a prompt that was tokenised anew differs from what the model wrote.
_LETTERS = list("ethin")
_OPENING, _CLOSING = ["<think>", "\nLet me see: "], ["...\n", "</think>", "\n\n"]

# These parts of the hidden state hold the token, the cue that the token is, the cue that was found, and noise.
_TOKEN, _CUE, _FOUND, _NOISE, _WIDTH = 0, 48, 64, 80, 128
_HEAD = 64


def call(name, **arguments):
    """The pieces of a reply that calls a tool."""
    return ["<tool_call>", f"\n{json.dumps({'name': name, 'arguments': arguments})}\n", "</tool_call>"]


def make_tokenizer(scripts):
    """Its 2,000 tokens keep a harness's prompt short, and the logits of that prompt small."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=2000, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator(topics.values(), trainer)
    core.add_special_tokens(["<|im_start|>", _END])
    pieces = {piece for script in scripts for cue, reply in script.items() for piece in (cue, *reply)}
    core.add_tokens(sorted({*_OPENING, *_CLOSING, *pieces}))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=_END, pad_token=_END, chat_template=TEMPLATES["qwen3"]
    )


def _steps(reply):
    """The pairs of tokens that may follow each other. None stands for the last token of the prompt."""
    yield from itertools.pairwise([None, *_OPENING])
    yield from itertools.product([_OPENING[-1], *_LETTERS], _LETTERS)
    yield from itertools.product(_LETTERS, _CLOSING[:1])
    yield from itertools.pairwise([*_CLOSING, *reply, _END])


@torch.no_grad()
def make_model(tokenizer, script):
    torch.manual_seed(0)
    config = transformers.Qwen3Config(
        vocab_size=len(tokenizer),
        hidden_size=_WIDTH,
        intermediate_size=_WIDTH,
        num_hidden_layers=2,
        num_attention_heads=1,
        num_key_value_heads=1,
        head_dim=_HEAD,
        max_position_embeddings=_CONTEXT,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        initializer_range=0.04,
        eos_token_id=tokenizer.eos_token_id,
        tie_word_embeddings=False,
        dtype="float32",
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    steps = [(cue, *step) for cue, reply in enumerate(script.values(), 1) for step in _steps(reply)]
    tokens = list(dict.fromkeys(before for _, before, _ in steps))
    assert len(tokens) <= _CUE - _TOKEN and len(script) < _FOUND - _CUE

    embeddings = model.model.embed_tokens.weight
    embeddings[:, _NOISE:] /= embeddings[:, _NOISE:].norm(dim=1, keepdim=True)
    embeddings[:, :_NOISE] = 0
    for start, texts in ((_TOKEN, tokens[1:]), (_CUE, list(script))):
        embeddings[:, start] = 1
        for place, id in enumerate(tokenizer.convert_tokens_to_ids(texts), start + 1):
            embeddings[id, start], embeddings[id, place] = 0, 1

    finder, swayer = model.model.layers
    _find_the_last_cue(finder, len(script))
    swayer.self_attn.q_norm.weight.fill_(2)
    swayer.self_attn.o_proj.weight[:_NOISE] = swayer.mlp.down_proj.weight[:_NOISE] = 0

    output = model.lm_head.weight
    output[:, :_NOISE] = 0
    output[:, _TOKEN:_CUE] = output[:, _FOUND:_NOISE] = -10
    for cue, before, after in steps:
        output[tokenizer.convert_tokens_to_ids(after), [_TOKEN + tokens.index(before), _FOUND + cue]] = 0
    return model


def _find_the_last_cue(layer, cues):
    """Every query is the same, and a later cue's key points closer to it. So all attention goes to the last cue."""
    attention = layer.self_attn
    for linear in (attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj, layer.mlp.down_proj):
        linear.weight.zero_()
    # The rotary embedding hardly turns these two dimensions, even over the whole context.
    along, across = _HEAD // 2 - 1, _HEAD // 2 - 2
    attention.q_proj.weight[along, _CUE:_FOUND] = 1
    attention.q_norm.weight.fill_(40)
    for cue in range(cues + 1):
        attention.k_proj.weight[along, _CUE + cue] = cue / cues
        attention.k_proj.weight[across, _CUE + cue] = math.sqrt(1 - (cue / cues) ** 2)
        attention.v_proj.weight[cue, _CUE + cue] = 1
        # This undoes the layer's norm, since an embedding has a squared length of 3.
        attention.o_proj.weight[_FOUND + cue, cue] = math.sqrt(3 / _WIDTH)
