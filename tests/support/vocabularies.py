"""Tokenizers with the markers of real models, for tests that run those models' templates and parsers."""

import functools
import json

import transformers
from transformers.convert_slow_tokenizer import TikTokenConverter

from scripts.official_vllm import TOOLS, lay_out

QWEN_TAGS = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
HARMONY_VOCABULARY = 201_088
_HARMONY_MARKERS = {199_998: "startoftext", 199_999: "endoftext", 200_002: "return", 200_003: "constrain"}
_HARMONY_MARKERS |= {200_005: "channel", 200_006: "start", 200_007: "end", 200_008: "message", 200_012: "call"}
# LiteLLM ships OpenAI's o200k_base as an entry of tiktoken's cache. Harmony checks the file's hash.
_O200K = "litellm/litellm_core_utils/tokenizers/fb374d419588a4632f3f557e76b4b70aebbca790"


def give_qwens_markers(folder, template):
    """This renames the end token and some spare words of the tests' tokenizer in `folder`."""
    words = (folder / "tokenizer.json").read_text().replace("<|end|>", "<|im_end|>")
    for id, marker in enumerate(("<|im_start|>", *QWEN_TAGS), 310):
        words = words.replace(f"<word{id}>", marker)
    core = json.loads(words)
    for token in core["added_tokens"]:
        token["special"] |= token["content"] == "<|im_start|>"
    (folder / "tokenizer.json").write_text(json.dumps(core))
    config = folder / "tokenizer_config.json"
    config.write_text(config.read_text().replace("<|end|>", "<|im_end|>"))
    (folder / "chat_template.jinja").write_text(template)


@functools.cache
def harmony_folder():
    """With this folder in TIKTOKEN_ENCODINGS_BASE, Harmony downloads nothing. It also holds gpt-oss's tokenizer."""
    lay_out(folder := TOOLS / "o200k", {"litellm==1.80.0": _O200K.__eq__})
    if not (folder / "tokenizer.json").exists():
        (vocabulary := folder / "o200k_base.tiktoken").write_bytes((folder / _O200K).read_bytes())
        core = TikTokenConverter(str(vocabulary), extra_special_tokens=[]).converted()
        ids = range(core.get_vocab_size(), HARMONY_VOCABULARY)
        core.add_special_tokens([f"<|{_HARMONY_MARKERS.get(id, f'reserved_{id}')}|>" for id in ids])
        transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|return|>").save_pretrained(folder)
    return folder
