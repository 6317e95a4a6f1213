"""Updates of every family, in every naming, become the tensors of the checkpoint as its authors wrote it."""

import pytest
import torch
import transformers
from safetensors.torch import save_file

from rollq_worker.engines.base import Refused
from rollq_worker.engines.vllm.layout import Layout, Translation, read_files
from tests.support.families import FAMILIES, make_family, save_as_on_the_hub


def layout_of(family, folder):
    model = make_family(family, 0)
    save_as_on_the_hub(family, model, folder)
    return Layout(folder, model.config.get_text_config(), tied=model.config.tie_word_embeddings)


def assert_translated(layout, tensors, expected, in_memory):
    translated = dict(Translation(layout, in_memory=in_memory).of(tensors))
    needed = {name for name in expected if not (layout.is_unused(name) or layout.is_tied_head(name))}
    assert needed <= translated.keys() <= expected.keys()
    assert [name for name in translated if not torch.equal(expected[name].float(), translated[name].float())] == []


@pytest.mark.parametrize("family", FAMILIES)
def test_from_memory_and_from_either_format_on_disk(family, tmp_path):
    layout, model = layout_of(family, tmp_path / "start"), make_family(family, 1)
    expected = dict(read_files(save_as_on_the_hub(family, model, tmp_path / "hub")))
    assert_translated(layout, model.state_dict().items(), expected, True)
    assert_translated(layout, expected.items(), expected, True)
    for original in (True, False):
        model.save_pretrained(tmp_path / str(original), save_original_format=original)
        assert_translated(layout, read_files(tmp_path / str(original)), expected, False)


def test_experts_are_fused_for_workers_that_started_from_fused_ones(tmp_path):
    model = make_family("mixtral", 0)
    model.save_pretrained(tmp_path / "fused", save_original_format=False)
    model.save_pretrained(tmp_path / "split")
    layout, split = Layout(tmp_path / "fused", model.config, tied=False), dict(read_files(tmp_path / "split"))
    assert_translated(layout, reversed(split.items()), model.state_dict(), False)
    del split["model.layers.1.block_sparse_moe.experts.5.w3.weight"]
    with pytest.raises(Refused, match=r"go with model\.layers\.1\.block_sparse_moe\.experts.* are missing"):
        list(Translation(layout, in_memory=False).of(split.items()))


@pytest.mark.parametrize("family", ["qwen3.5", "gemma3"])
def test_a_text_model_alone_keeps_the_starting_towers(family, tmp_path):
    layout, whole = layout_of(family, tmp_path / "start"), make_family(family, 1)
    text = transformers.AutoModelForCausalLM.from_config(whole.config.get_text_config())
    text.model.load_state_dict(whole.get_decoder().state_dict())
    text.lm_head.load_state_dict(whole.lm_head.state_dict())
    text.save_pretrained(tmp_path / "text")
    towers = {name: tensor for name, tensor in read_files(layout.folder) if "visual" in name or "vision" in name}
    towers |= {name: tensor for name, tensor in read_files(layout.folder) if "projector" in name}
    expected = dict(read_files(save_as_on_the_hub(family, whole, tmp_path / "hub"))) | towers
    assert_translated(layout, text.state_dict().items(), expected, True)
    assert_translated(layout, read_files(tmp_path / "text"), expected, False)
    with pytest.raises(Refused, match="lack the tensor"):
        assert_translated(layout, [*text.state_dict().items(), next(iter(towers.items()))], expected, True)


def test_an_unquantised_update_of_a_quantised_start_names_the_flag(tmp_path):
    model, name = make_family("llama", 0), "model.layers.0.mlp.up_proj.weight"
    model.config.quantization_config = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    model.config.save_pretrained(tmp_path)
    quantised = {name: model.state_dict()[name].to(torch.float8_e4m3fn), f"{name}_scale": torch.ones(1)}
    save_file(model.state_dict() | quantised, tmp_path / "model.safetensors")
    layout = Layout(tmp_path, model.config, tied=False)
    assert_translated(layout, (model.state_dict() | quantised).items(), model.state_dict() | quantised, True)
    with pytest.raises(Refused, match="--quantization"):
        list(Translation(layout, in_memory=True).of(model.state_dict().items()))
