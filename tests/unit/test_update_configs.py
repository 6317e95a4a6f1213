"""What an update changes besides the weights is refused, and what trainers change on their way is not."""

import importlib.resources
import json
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers

from rollq.weights.export import Export, config_files
from rollq_worker.engines.base import Refused
from rollq_worker.engines.vllm.configs import Configs, read_configs
from tests.support.families import FAMILIES, make_family, save_as_on_the_hub
from tests.support.models import EOS, adapted, make_tokenizer

CONFIG, GENERATION, TOKENIZER = "config.json", "generation_config.json", "tokenizer.json"
YARN = {"rope_type": "yarn", "rope_theta": 10_000.0, "factor": 4.0, "original_max_position_embeddings": 256}


def started_on(folder, has_own_template=False, **flags):
    """The configs of an engine, with as much of vLLM's model config as they read."""
    defaults = {"skip_tokenizer_init": False, "tokenizer": folder, "generation_config": "auto"}
    defaults |= {"override_generation_config": {}}
    if "hf_config" not in flags:
        flags["hf_config"] = transformers.AutoConfig.from_pretrained(folder)
    return Configs(folder, SimpleNamespace(**defaults | flags), has_own_template=has_own_template)


def edited(folder, name, changes):
    """The folder's files with these changes in one. A dotted key is nested, and `...` removes a field."""
    files = read_configs(folder)
    content = json.loads(files.get(name, "{}"))
    for key, value in changes.items():
        *parents, last = key.split(".")
        holder = content
        for parent in parents:
            holder = holder[parent]
        holder[last] = value
        if value is ...:
            del holder[last]
    return files | {name: json.dumps(content).encode()}


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    folders = {}

    def folder_of(family):
        if family not in folders:
            folders[family] = save_as_on_the_hub(family, make_family(family, 0), tmp_path_factory.mktemp("start"))
        return folders[family]

    return folder_of


@pytest.fixture
def chat_model(start, tmp_path):
    """Its generation config says more than its config, as those on the Hub do."""
    folder = shutil.copytree(start("qwen3"), tmp_path / "chat")
    (folder / GENERATION).write_text(json.dumps({"eos_token_id": [EOS, 7], "do_sample": True, "temperature": 0.6}))
    return folder


@pytest.mark.parametrize("family", FAMILIES)
def test_what_a_trainer_saves_of_any_family_passes(start, family, tmp_path):
    built, configs = make_family(family, 1), started_on(start(family))
    loaded = type(built).from_pretrained(start(family), dtype=torch.bfloat16, attn_implementation="eager")
    for config in (loaded.config, loaded.config.get_text_config()):
        config.update({"use_cache": False, "pad_token_id": EOS, "bos_token_id": None, "attention_dropout": 0.1})
    loaded.save_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(start(family), padding_side="left", model_max_length=99)
    tokenizer(["a", "bc"], padding=True, truncation=True)
    tokenizer.save_pretrained(tmp_path)
    for files in (read_configs(tmp_path), config_files(loaded, None), config_files(built, torch.float16), {}):
        configs.check(files)


@pytest.mark.parametrize("family", ["qwen3.5", "gemma3"])
def test_a_text_model_alone_is_compared_with_that_part(start, family):
    configs = started_on(start(family))
    text = transformers.AutoModelForCausalLM.from_config(make_family(family, 1).config.get_text_config())
    configs.check(config_files(text, None))
    text.config.rms_norm_eps = 0.1
    with pytest.raises(Refused, match=r"rms_norm_eps = 0\.1"):
        configs.check(config_files(text, None))


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("llama", "model_type", "mistral"),
        ("llama", "model_type", ...),
        ("llama", "rope_parameters", YARN),
        ("llama", "logit_scale", 2.0),
        ("llama", "quantization_config", {"quant_method": "fp8"}),
        ("qwen3", "hidden_act", "gelu"),
        ("granite-moe", "logits_scaling", 8.0),
        ("granite-moe", "residual_multiplier", 0.2),
        ("deepseek-v3", "topk_group", 2),
        ("deepseek-v3", "scoring_func", "softmax"),
        ("deepseek-v3", "max_position_embeddings", 4096),
        ("gpt-oss", "swiglu_limit", 3.0),
        ("gpt-oss", "layer_types", ["full_attention"] * 2),
        ("gpt2", "layer_norm_epsilon", 0.1),
        ("gpt2", "scale_attn_by_inverse_layer_idx", True),
        ("gemma3", "text_config.query_pre_attn_scalar", 16),
        ("gemma3", "text_config.final_logit_softcapping", 30.0),
        ("gemma3", "vision_config.layer_norm_eps", 0.1),
        ("qwen2.5-vl", "image_token_id", 299),
        ("qwen2.5-vl", "vision_config.window_size", 56),
    ],
)
def test_a_field_that_changes_what_is_computed_is_refused_by_name(start, family, key, value):
    with pytest.raises(Refused, match=rf"its config has {key}.*new queue"):
        started_on(start(family)).check(edited(start(family), CONFIG, {key: value}))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"dtype": ..., "torch_dtype": "bfloat16", "transformers_version": "4.51.0", "_name_or_path": "/a"}),
        ("llama", {"rope_parameters": ..., "rope_theta": 10_000.0, "rope_scaling": None, "mlp_bias": ...}),
        ("llama", {"architectures": ["FSDPLlamaForCausalLM"], "unsloth_fixed": True, "max_position_embeddings": 9}),
        ("mixtral", {"output_router_logits": True, "router_aux_loss_coef": 0.5, "router_jitter_noise": 0.1}),
        ("qwen2.5-vl", {"hidden_size": 128, "use_cache": False, "eos_token_id": EOS, "pad_token_id": 1}),
    ],
)
def test_a_config_in_other_words_or_with_settings_for_training_passes(start, family, changes):
    started_on(start(family)).check(edited(start(family), CONFIG, changes))


def test_a_quantisation_config_may_gain_defaults_and_may_not_change_or_go(start, tmp_path):
    folder = shutil.copytree(start("llama"), tmp_path / "fp8")
    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    (folder / CONFIG).write_bytes(edited(folder, CONFIG, {"quantization_config": fp8})[CONFIG])
    started_on(folder).check(edited(folder, CONFIG, {"quantization_config.dequantize": False}))
    for changes in ({"quantization_config.activation_scheme": "static"}, {"quantization_config": ...}):
        with pytest.raises(Refused, match="quantization_config"):
            started_on(folder).check(edited(folder, CONFIG, changes))


def test_an_adapter_may_be_trained_on_a_quantised_model_and_not_on_another(start, tmp_path):
    configs, tuned = started_on(start("llama")), adapted(make_family("llama", 0), 1)
    tuned.config.quantization_config = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    Export(tuned, as_adapter=True).save_pretrained(tmp_path)
    configs.check_adapter(read_configs(tmp_path))
    tuned.config.rope_parameters = YARN
    Export(tuned, as_adapter=True).save_pretrained(tmp_path)
    with pytest.raises(Refused, match="rope_parameters"):
        configs.check_adapter(read_configs(tmp_path))


def test_a_model_with_code_of_its_own_is_compared_by_the_engines_class(start, tmp_path):
    class OwnConfig(transformers.PreTrainedConfig):
        model_type = "own"

        def __init__(self, depth_scale=1.4, **more):
            self.depth_scale = depth_scale
            super().__init__(**more)

    (tmp_path / CONFIG).write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig"}}')
    configs = started_on(tmp_path, hf_config=OwnConfig())
    configs.check(edited(tmp_path, CONFIG, {"depth_scale": 1.4}))
    with pytest.raises(Refused, match="depth_scale = 2"):
        configs.check(edited(tmp_path, CONFIG, {"depth_scale": 2}))


@pytest.mark.parametrize("name", [CONFIG, GENERATION, TOKENIZER, "tokenizer_config.json", "preprocessor_config.json"])
@pytest.mark.parametrize("content", [b"", b'{"model_ty', b"[]"])
def test_a_file_that_cannot_be_read_is_refused(start, name, content):
    with pytest.raises(Refused, match=f"its {name} cannot be read"):
        started_on(start("llama")).check(read_configs(start("llama")) | {name: content})


def test_a_config_that_transformers_rejects_is_refused(start):
    with pytest.raises(Refused, match="settings cannot be read"):
        started_on(start("llama")).check(edited(start("llama"), CONFIG, {"num_attention_heads": "two"}))


@pytest.mark.parametrize(
    "changes", [{"eos_token_id": [EOS, 7, 8]}, {"eos_token_id": EOS}, {"temperature": ...}, {"top_k": 20}], ids=str
)
def test_other_end_tokens_or_sampling_defaults_are_refused(chat_model, changes):
    with pytest.raises(Refused, match=f"generation config has {next(iter(changes))}"):
        started_on(chat_model).check(edited(chat_model, GENERATION, changes))


def test_a_generation_config_that_ends_and_samples_alike_passes(chat_model):
    configs = started_on(chat_model)
    configs.check(edited(chat_model, GENERATION, {"eos_token_id": [7, EOS], "top_p": 1.0, "pad_token_id": 3}))
    configs.check(edited(chat_model, GENERATION, {"eos_token_id": 7}))
    configs.check(config_files(make_family("qwen3", 1), None))
    with pytest.raises(Refused, match="eos_token_id"):
        configs.check({CONFIG: edited(chat_model, CONFIG, {"eos_token_id": 9})[CONFIG]})


def test_a_model_built_from_its_config_passes_where_the_hubs_file_has_the_same_mark(chat_model):
    (chat_model / GENERATION).write_bytes(edited(chat_model, GENERATION, {"_from_model_config": True})[GENERATION])
    started_on(chat_model).check(config_files(make_family("qwen3", 1), None))
    with pytest.raises(Refused, match="temperature"):
        started_on(chat_model).check(edited(chat_model, GENERATION, {"temperature": 0.9}))


@pytest.mark.slow
def test_a_tokenizer_saved_again_passes_beside_mistrals_own_file(start, tmp_path):
    folder = shutil.copytree(start("llama"), tmp_path / "mistral")
    (folder / CONFIG).write_bytes(edited(folder, CONFIG, {"model_type": "mistral"})[CONFIG])
    shutil.copy(importlib.resources.files("mistral_common") / "data/tekken_240911.json", folder / "tekken.json")
    tokenizer, configs = make_tokenizer(), started_on(folder)
    tokenizer.model_max_length = 99
    tokenizer.save_pretrained(tmp_path / "saved")
    configs.check(read_configs(tmp_path / "saved"))
    with pytest.raises(Refused, match=r"tekken\.json"):
        configs.check(edited(folder, "tekken.json", {"config.pattern": "."}))


def _with_a_token(tokenizer):
    tokenizer.add_tokens(["<tool>"])


def _with_another_end(tokenizer):
    tokenizer.eos_token = "</think>"


def _in_lower_case(tokenizer):
    from tokenizers.normalizers import Lowercase

    tokenizer.backend_tokenizer.normalizer = Lowercase()


def _with_a_first_token(tokenizer):
    from tokenizers.processors import TemplateProcessing

    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<|end|> $A", special_tokens=[("<|end|>", EOS)])


def _with_another_template(tokenizer):
    tokenizer.chat_template += "<think>"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (_with_a_token, "the id of '<tool>'"),
        (_with_another_end, "eos_token = </think>"),
        (_in_lower_case, "how it encodes"),
        (_with_a_first_token, "how it encodes"),
        (_with_another_template, "chat template"),
    ],
)
def test_another_tokenizer_or_chat_template_is_refused(start, tmp_path, change, reason):
    change(tokenizer := make_tokenizer())
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(Refused, match=reason):
        started_on(start("llama")).check(read_configs(tmp_path))


def test_a_tokenizer_with_a_pad_token_and_its_template_in_the_older_place_passes(start, tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.save_pretrained(tmp_path, save_jinja_files=False)
    started_on(start("llama")).check(read_configs(tmp_path))
    with pytest.raises(Refused, match="chat template"):
        started_on(start("llama")).check(edited(tmp_path, "tokenizer_config.json", {"chat_template": "other"}))


def test_a_processor_is_compared_in_either_of_its_forms(start):
    folder = start("qwen2.5-vl")
    configs, saved = started_on(folder), transformers.Qwen2VLImageProcessorPil.from_pretrained(folder).to_dict()

    def nested(**changes):
        return {"processor_config.json": json.dumps({"image_processor": saved | changes}).encode()}

    configs.check(nested())
    for files in (nested(do_normalize=False), edited(folder, "preprocessor_config.json", {"max_pixels": 9999})):
        with pytest.raises(Refused, match="image processor config has"):
            configs.check(files)
    with pytest.raises(Refused, match="image_seq_length = 9"):
        started_on(start("gemma3")).check(edited(start("gemma3"), "processor_config.json", {"image_seq_length": 9}))


def test_what_the_workers_flags_override_may_differ(chat_model, tmp_path):
    longer = transformers.AutoConfig.from_pretrained(chat_model, rope_parameters=dict(YARN))
    for files in (edited(chat_model, CONFIG, {"rope_parameters": YARN}), edited(chat_model, CONFIG, {"dtype": None})):
        started_on(chat_model, hf_config=longer).check(files)
    for flags in ({"generation_config": "vllm"}, {"override_generation_config": {"temperature": 1}}):
        started_on(chat_model, **flags).check(edited(chat_model, GENERATION, {"temperature": 0.9}))
    started_on(chat_model, has_own_template=True).check({"chat_template.jinja": b"other"})
    _with_a_token(tokenizer := make_tokenizer())
    tokenizer.save_pretrained(tmp_path)
    started_on(chat_model, tokenizer="another/tokenizer").check(read_configs(tmp_path))
