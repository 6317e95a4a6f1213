"""Each sequence of `model(**batch.model_inputs)` gets the logprobs that it gets alone, or there is an error."""

import pickle

import numpy as np
import pytest
import torch
import transformers
from msgspec.structs import replace

from rollq import RollqError, collate, pack
from rollq.training import model_inputs
from tests.support.batches import PADDINGS, logprobs_of, made_up
from tests.support.families import FAMILIES, TEXT, make_family, save_as_on_the_hub
from tests.support.images import file_of, picture, processor_of
from tests.support.models import EOS, TOLERANCE, long_prompt

HYBRIDS = ("qwen3.5", "nemotron-h")
SMALL = {"vocab_size": 320, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2, "pad_token_id": 0}
MIXING = {"bloom": SMALL | {"n_head": 2}, "mamba": SMALL, "minimax": TEXT}
ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "intermediate_size": 32}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
FURTHER_SIZES = {
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 16},
    "olmoe": EXPERTS,
    "llama4_text": {"num_local_experts": 2, "intermediate_size_mlp": 32, "attention_chunk_size": 16},
    "gemma4_text": {"vocab_size_per_layer_input": 320, "hidden_size_per_layer_input": 8},
}
FAMILY_TYPES = {getattr(transformers, name).config_class.model_type for name, _ in FAMILIES.values()}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def sampled_by(model, reply, input_ids, images=(), **inputs):
    """A result whose logprobs are those of a forward pass over its sequence alone."""
    logits = model(input_ids=input_ids, **inputs).logits[0, -reply - 1 : -1]
    logprobs = logits.log_softmax(-1).gather(1, input_ids[0, -reply:, None])[:, 0].numpy()
    rollout = {"token_ids": input_ids[0, -reply:].numpy(), "logprobs": logprobs}
    return made_up(input_ids[0, :-reply].numpy(), rollout, images=list(images), model_type=model.config.model_type)


def texts(model):
    return [sampled_by(model, reply, torch.tensor(long_prompt(size, size))[None]) for size, reply in [(30, 4), (19, 9)]]


def largest_gap(model, batch):
    gaps = logprobs_of(model, batch).numpy() - batch.logprobs[:, 1:]
    return np.abs(gaps[batch.loss_mask[:, 1:]]).max(initial=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_padding_is_right_in_every_family(family):
    model = make_family(family, 0, **{"sliding_window": 8} if family in ("gemma3", "gpt-oss", "mixtral") else {})
    assert model.config.get_text_config().use_cache
    results = texts(model)
    for attention in {"eager", model.config._attn_implementation}:
        model.set_attn_implementation(attention)
        for padding in PADDINGS:
            batch = collate(results, pad_id=EOS, padding=padding)
            if padding == "packed" and family in HYBRIDS:
                with pytest.raises(RollqError, match="not sure to stay apart"):
                    largest_gap(model, batch)
                batch = collate(results[:1], pad_id=EOS, padding=padding)
            assert largest_gap(model, batch) < TOLERANCE, (attention, padding)


@pytest.mark.parametrize("model_type", sorted(model_inputs._PACKED_TYPES - FAMILY_TYPES))
def test_every_other_type_that_is_packed_keeps_its_sequences_apart(model_type):
    sizes, loader = SMALL | ATTENTION | FURTHER_SIZES.get(model_type, {}), transformers.AutoModelForCausalLM
    if model_type in model_inputs._GRID_POSITIONS:
        rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
        vision = {"depth": 1, "hidden_size": 32, "embed_dim": 32, "num_heads": 2, "intermediate_size": 32}
        sizes = {"text_config": sizes | {"rope_parameters": rope}, "vision_config": vision}
        loader = transformers.AutoModelForImageTextToText
    model = loader.from_config(transformers.AutoConfig.for_model(model_type, **sizes)).eval()
    batch = collate(texts(model), pad_id=EOS, padding="packed")
    assert largest_gap(model, batch) < TOLERANCE
    assert not torch.allclose(
        model(**batch.model_inputs).logits, model(torch.tensor(batch.input_ids)).logits, atol=1e-4
    )


def test_a_packed_row_is_refused_for_an_old_transformers(monkeypatch):
    monkeypatch.setattr("transformers.__version__", "4.51.3")
    with pytest.raises(RollqError, match=r"from transformers 5\.10"):
        collate([made_up([1], [2], [3])], pad_id=0, padding="packed").model_inputs  # noqa: B018


@pytest.mark.parametrize("model_type", MIXING)
def test_a_packed_row_is_refused_for_a_model_that_would_mix_its_sequences(model_type):
    config = transformers.AutoConfig.for_model(model_type, **MIXING[model_type])
    results = texts(model := transformers.AutoModelForCausalLM.from_config(config).eval())
    with pytest.raises(RollqError, match=f"apart in {model_type}; use padding='right'"):
        largest_gap(model, collate(results, pad_id=EOS, padding="packed"))
    (alone,) = pack(results, max_tokens=100)
    assert len(alone) == 2 and max(largest_gap(model, micro) for micro in alone) < TOLERANCE
    unnamed = [replace(result, model_type=None) for result in results]
    assert largest_gap(model, collate(unnamed, pad_id=EOS, padding="packed")) > 10 * TOLERANCE
    assert max(largest_gap(model, collate(results, pad_id=EOS, padding=one)) for one in PADDINGS[:3]) < TOLERANCE


def test_a_packed_rows_inputs_grow_with_its_length_and_not_with_the_square():
    inputs = collate([made_up([1], *[[2] * 999] * 4)], pad_id=0, padding="packed").model_inputs
    assert max(value.numel() for value in inputs.values() if torch.is_tensor(value)) == 4000


@pytest.mark.parametrize("model_type", sorted(model_inputs._GRID_POSITIONS))
def test_packed_images_get_the_positions_that_the_model_would_give_them(model_type):
    config = transformers.AutoConfig.for_model(model_type)
    # The positions need no weights.
    model = object.__new__(transformers.MODEL_MAPPING[type(config)])
    vars(model)["config"] = config
    types, grids = torch.tensor([[0, 0, *[1] * 6, 0, *[1] * 8, 0, 0]]), torch.tensor([[1, 4, 6], [1, 8, 4]])
    expected, _ = model.get_rope_index(types, mm_token_type_ids=types, image_grid_thw=grids)
    images = {"mm_token_type_ids": types.repeat(1, 2), "image_grid_thw": grids.repeat(2, 1)}
    found = model_inputs._grid_positions([0, 19, 38], model_inputs.Layout(True, model_type, images, merge_size=2))
    assert torch.equal(found[1:], expected.repeat(1, 1, 2))


@pytest.fixture(scope="module", params=["qwen2.5-vl", "qwen3-vl-moe", "gemma3"])
def seeing(request, tmp_path_factory):
    """A model, its processor, and results with two images, with none, and with one."""
    model = make_family(request.param, 0)
    folder = save_as_on_the_hub(request.param, model, tmp_path_factory.mktemp("seeing"))
    processor = processor_of(folder)
    mark = processor.image_token if request.param == "gemma3" else "<|vision_start|><|image_pad|><|vision_end|>"

    @torch.no_grad()
    def result(*sizes, **options):
        images = [picture(0, size) for size in sizes]
        text = "".join(f"see {mark}" for _ in images) + "and the answer"
        inputs = processor(text=[text], images=[images] if images else None, return_tensors="pt", **options)
        made = sampled_by(model, 6, images=map(file_of, images), **inputs)
        return replace(made, mm_processor_kwargs=options)

    smaller = {} if request.param == "gemma3" else {"size": {"shortest_edge": 32 * 32, "longest_edge": 64 * 96}}
    return model, processor, [result((64, 128), (130, 90)), result(), result((128, 128), **smaller)]


@pytest.mark.parametrize("padding", PADDINGS)
def test_rows_with_and_without_images_share_a_batch(seeing, padding):
    model, processor, results = seeing
    for some in (results, [results[1]] * 2, [replace(result, model_type=None) for result in results[::-1]]):
        batch = collate(some, pad_id=EOS, padding=padding, processor=processor)
        if (model.config.model_type, padding, len(some)) == ("gemma3", "packed", 3):
            with pytest.raises(RollqError, match="apart in gemma3 with images"):
                largest_gap(model, batch)
            (batches,) = pack(some, max_tokens=1000, processor=processor)
        else:
            batches = [batch]
        assert max(largest_gap(model, batch) for batch in batches) < TOLERANCE


def test_every_rank_runs_the_image_encoder_in_every_step(seeing):
    model, processor, results = seeing
    limit = max(len(result.prompt_ids) + 6 for result in results)
    shares = pickle.loads(pickle.dumps(list(pack(results, ranks=4, max_tokens=limit, processor=processor))))
    micros = [micro for share in shares for micro in share]
    assert sorted(index for micro in micros for index in micro.index) == [-1, -1, 0, 1, 2]
    for micro in micros:
        assert "pixel_values" in micro.model_inputs and micro.input_ids.size <= limit
        assert largest_gap(model, micro) < TOLERANCE


def test_a_processor_whose_placeholders_are_not_the_engines_is_refused(seeing):
    _, processor, (first, _, last) = seeing
    shorter = np.delete(last.prompt_ids, np.flatnonzero(last.prompt_ids == 300)[0])
    for wrong in (replace(last, prompt_ids=shorter), replace(first, images=[]), replace(last, images=first.images)):
        with pytest.raises(RollqError, match=r"sequence 1 .* placeholders, but the processor makes"):
            collate([first, wrong], pad_id=EOS, processor=processor)
    with pytest.raises(TypeError, match="cannot place images"):
        collate([first], pad_id=EOS, processor=processor.tokenizer)
