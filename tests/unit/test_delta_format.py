"""A patched checkpoint equals the trainer's tensors bit for bit, or the patch says that it failed."""

import shutil
import tempfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load

from rollq import CorruptRecord
from rollq.weights import served, share
from rollq.weights.export import Export, Rounding
from rollq.weights.pairs import Pairs
from rollq.weights.served import ServedCopy
from rollq_schemas.weights import delta
from rollq_schemas.weights.delta import PIECE_VALUES
from rollq_worker.engines.shards import extents
from tests.support.families import FAMILIES, make_family, stored_otherwise
from tests.support.training import assert_same_bits, nudge, read_checkpoint, stored_tensors

FIXTURES = Path(__file__).parents[1] / "fixtures"
SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=150)
FLOATS = [torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2]
DTYPES = [*FLOATS, torch.int8, torch.uint8, torch.int32, torch.int64]


def update(copy, source, rounding=Rounding(None)):  # noqa: B008
    """Returns whether it makes a delta."""
    source = Pairs(source, {"model_type": "any"}, as_adapter=False) if isinstance(source, dict) else source
    return copy.update(source, rounding, as_delta=True)


class Line:
    """A trainer's copy, and a worker's."""

    def __init__(self, folder, *source, configs=None):
        self.copy, self.deltas, self.root, self.folder = ServedCopy(), [], Path(folder), Path(folder, "weights")
        assert not update(self.copy, *source)
        self.folder.mkdir()
        for name, content in self.copy.files(configs or {}).items():
            _write(self.folder / name, content())

    def step(self, *source):
        assert update(self.copy, *source)
        self.deltas.append(self.root / f"{len(self.deltas)}.delta.safetensors")
        _write(self.deltas[-1], self.copy.delta())
        return self.deltas[-1]

    def patch(self, deltas):
        delta.apply(deltas, extents(self.folder))


@pytest.fixture(params=["host", "device"])
def either_comparison(request, monkeypatch):
    """A GPU's way of comparing works on a CPU's tensors too."""
    if request.param == "device":
        monkeypatch.setattr(share, "_HOST", "none")


def _write(path, blocks):
    with path.open("wb") as file:
        file.writelines(blocks)


def any_bits(dtype, shape, seed):
    """Random bits include NaNs of every payload, infinities and subnormals."""
    chance, count = torch.Generator().manual_seed(seed), torch.Size(shape).numel()
    data = torch.randint(256, (count * dtype.itemsize + 8,), dtype=torch.uint8, generator=chance)
    return data[: count * dtype.itemsize].view(dtype).reshape(shape)


def changed(tensor, part, seed):
    chosen = torch.rand(tensor.numel(), 1, generator=torch.Generator().manual_seed(seed)) < part
    old, new = (t.reshape(-1).view(torch.uint8).view(-1, t.dtype.itemsize) for t in (tensor, tensor.clone()))
    new[:] = torch.where(chosen, old ^ (1 + seed % 255), old)
    return new.reshape(-1).view(tensor.dtype).reshape(tensor.shape)


KINDS = st.tuples(st.sampled_from(DTYPES), st.lists(st.integers(1, 40), max_size=3))
MODELS = st.dictionaries(st.text("ab.@/é0", min_size=1, max_size=6), KINDS, min_size=1, max_size=4)
SHARES = st.lists(st.sampled_from([0, 0.002, 0.3, 1]), min_size=1, max_size=4)


@SEEDED
@given(MODELS, SHARES, st.integers(0, 2**20), st.booleans())
def test_any_chain_of_changes_arrives_bit_for_bit_and_may_be_applied_twice(model, shares, seed, at_once):
    tensors = {name: any_bits(*kind, seed) for name, kind in model.items()}
    with tempfile.TemporaryDirectory() as folder:
        line = Line(folder, tensors)
        for step, part in enumerate(shares):
            tensors = {name: changed(tensor, part, seed + step) for name, tensor in tensors.items()}
            file = line.step(tensors)
            if not at_once:
                line.patch([file])
                assert_same_bits(read_checkpoint(line.folder), tensors)
        line.patch(line.deltas)
        assert_same_bits(read_checkpoint(line.folder), tensors)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_nan_that_stays_is_no_change_and_a_zero_that_changes_its_sign_is_one(dtype, tmp_path, either_comparison):
    def tensors(zero, last):
        values = {"nan": [torch.nan, 1], "zero": [zero], "other": [last], "empty": []}
        return {name: torch.tensor(row).to(dtype) for name, row in values.items()} | {"mask": torch.tensor([True])}

    line = Line(tmp_path, tensors(0.0, 1.0))
    for zero, last, patched in ((0.0, 1.0, 0), (-0.0, 1.0, 1), (-0.0, torch.nan, 1)):
        line.patch([line.step(tensors(zero, last))])
        with delta.reading(line.deltas[-1:]) as patches:
            assert sum(len(delta.decode(patch.frame(), dtype.itemsize)[0]) for patch in patches) == patched
        assert_same_bits(read_checkpoint(line.folder), tensors(zero, last))


@SEEDED
@given(st.data())
def test_a_damaged_delta_never_passes_for_other_weights(data):
    before = {"a": any_bits(torch.bfloat16, (50, 9), 0), "b": any_bits(torch.float32, (70,), 1)}
    after = {name: changed(tensor, 0.2, 2) for name, tensor in before.items()}
    with tempfile.TemporaryDirectory() as folder:
        line = Line(folder, before)
        whole = line.step(after).read_bytes()
        at, cut = data.draw(st.integers(0, len(whole) - 1)), data.draw(st.sampled_from([0, 1, 1, 1, len(whole)]))
        line.deltas[0].write_bytes(whole[:at] + data.draw(st.binary(min_size=1, max_size=1)) + whole[at + cut :])
        try:
            line.patch(line.deltas)
        except CorruptRecord:
            return
        assert_same_bits(read_checkpoint(line.folder), after)


def test_a_delta_on_the_wrong_weights_names_the_piece(tmp_path):
    versions = [{"same": torch.ones(9), "moving": torch.arange(9.0).clamp(max=top)} for top in (8, 7, 8)]
    versions[1]["moving"][0] = versions[2]["moving"][0] = 5
    line = Line(tmp_path, versions[0])
    skipped, second = map(line.step, versions[1:])
    with pytest.raises(CorruptRecord, match="after patching, the piece that begins in same lacks"):
        line.patch([second])
    line.patch([skipped, second])


def test_changes_at_the_edges_of_pieces_and_shards_arrive(tmp_path, monkeypatch, either_comparison):
    monkeypatch.setattr(served, "SHARD_BYTES", 1000)
    tensors = {"long": torch.zeros(2 * PIECE_VALUES + 3, dtype=torch.bfloat16), "turned": torch.rand(30, 20).T}
    line = Line(tmp_path, tensors)
    tensors["long"][[0, PIECE_VALUES - 1, PIECE_VALUES, -1]] = tensors["turned"][3, 4] = 1
    line.patch([line.step(tensors)])
    assert len(list(line.folder.glob("model-0000?-of-00002.safetensors"))) == 2
    assert_same_bits(read_checkpoint(line.folder), tensors)


def test_many_small_tensors_share_pieces_and_an_iterator_may_reuse_its_memory(tmp_path):
    def through_one_buffer(tensors):
        buffer = torch.empty(100_000)
        pairs = ((name, buffer[: len(tensor)].copy_(tensor)) for name, tensor in tensors.items())
        return Pairs(pairs, {"model_type": "any"}, as_adapter=False)

    before = {f"t{number}": torch.rand(99_000 + number) for number in range(50)}
    after = {name: changed(tensor, 0.01, 1) for name, tensor in before.items()}
    line = Line(tmp_path, through_one_buffer(before))
    line.patch([line.step(through_one_buffer(after))])
    assert_same_bits(read_checkpoint(line.folder), after)
    with delta.reading(line.deltas) as patches:
        assert len(patches) == 3


OTHERS = [{"a": torch.ones(3)}, {"a": torch.ones(1, 2)}, {"a": torch.ones(2).half()}, {"b": torch.ones(2)}]
OTHERS += [{"a": torch.ones(2), "b": more} for more in (torch.ones(0), torch.ones(PIECE_VALUES))]


@pytest.mark.parametrize("other", OTHERS)
def test_other_names_shapes_or_dtypes_make_no_delta(other):
    copy = ServedCopy()
    first, second, third = ({"a": torch.ones(2)}, other, {"a": torch.ones(2)})
    for tensors in (first, second, third):
        assert not update(copy, tensors)
        assert_same_bits(load(b"".join(copy.files({})["model.safetensors"]())), tensors)


def test_an_update_that_broke_off_is_followed_by_no_delta():
    copy, large = ServedCopy(), torch.zeros(PIECE_VALUES)
    update(copy, {"a": large, "b": torch.ones(2)})
    with pytest.raises(ValueError, match="b is offloaded"):
        update(copy, {"a": large + 1, "b": torch.ones(2, device="meta")})
    assert not update(copy, {"a": large + 1, "b": torch.ones(2)})


def test_a_step_that_changes_everything_needs_memory_for_a_piece_and_not_for_the_model(monkeypatch):
    monkeypatch.setattr(share, "cores", lambda: 1)
    copy, values = ServedCopy(), torch.zeros(64 * PIECE_VALUES, dtype=torch.bfloat16)
    update(copy, {"a": values})
    tracemalloc.start()
    try:
        assert update(copy, {"a": values.add_(1)})
        assert tracemalloc.get_traced_memory()[1] < 80 * 1024**2 < copy.size / 3
    finally:
        tracemalloc.stop()


def test_comparing_leaves_the_trainers_number_of_threads_alone():
    with ThreadPoolExecutor() as before, ThreadPoolExecutor() as after:
        count = before.submit(torch.get_num_threads).result()
        update(ServedCopy(), {"a": torch.ones(2)})
        assert after.submit(torch.get_num_threads).result() == count


@pytest.mark.parametrize("sample", ["delta1", "delta2"])
def test_a_stored_delta_of_each_format_still_applies(tmp_path, sample):
    folder = Path(shutil.copy(FIXTURES / "delta1/before.tensors", tmp_path / "model.safetensors")).parent
    delta.apply([FIXTURES / sample / "step.delta"], extents(folder))
    expected = {"a": torch.tensor([[0, -0.0], [2, 9]]).bfloat16(), "b": torch.tensor([1.5]), "c": torch.tensor([7])}
    assert_same_bits(read_checkpoint(folder), expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_patched_into_what_transformers_saves_in_bfloat16(family, tmp_path):
    def stored(model):
        return Export(model, as_adapter=False), Rounding(torch.bfloat16)

    model = make_family(family, 0)
    line = Line(tmp_path, *stored(model), configs=Export(model, as_adapter=False).config_files(torch.bfloat16))
    line.patch([line.step(*stored(nudge(model, 1)))])
    model.save_pretrained(tmp_path / "master")
    patched, master = read_checkpoint(line.folder), read_checkpoint(tmp_path / "master")
    assert_same_bits(patched, {name: tensor.to(patched[name].dtype) for name, tensor in master.items()})
    rounded = type(model).from_pretrained(tmp_path / "master", dtype=torch.bfloat16)
    assert transformers.AutoConfig.from_pretrained(line.folder).dtype == torch.bfloat16
    assert_same_bits(type(model).from_pretrained(line.folder).state_dict(), rounded.state_dict())
    # A model that was loaded remembers its checkpoint's layout, and a new one does not.
    assert_same_bits(stored_tensors(rounded, Rounding(torch.bfloat16)), patched)


def test_tensors_that_are_transposed_or_joined_as_they_are_saved_are_patched_too(tmp_path):
    model = stored_otherwise(make_family("llama", 0))
    line = Line(tmp_path, Export(model, as_adapter=False))
    line.patch([line.step(Export(nudge(model, 1), as_adapter=False))])
    model.save_pretrained(tmp_path / "saved")
    assert_same_bits(read_checkpoint(line.folder), read_checkpoint(tmp_path / "saved"))
    assert {"turned", "both"} < {word for name in read_checkpoint(line.folder) for word in name.split(".")}


def test_fused_experts_are_compared_where_they_lie_and_converted_only_once(monkeypatch):
    model, loading = make_family("qwen3-moe", 0), transformers.core_model_loading
    list(Export(model, as_adapter=False).parts(Rounding(None)))
    monkeypatch.delattr(loading, "revert_weight_conversion")
    places = [part.values.data_ptr() for part in Export(model, as_adapter=False).parts(Rounding(None))]
    assert places == [tensor.data_ptr() for tensor in model.state_dict().values()]


@pytest.mark.extra_models
def test_a_tensor_of_more_than_two_to_the_31_values(tmp_path):
    values, places = torch.zeros(2**31 + 1000, dtype=torch.bfloat16), [0, 2**31 - 1, 2**31, 2**31 + 999]
    line = Line(tmp_path, {"vast": values})
    values[places] = 3
    line.patch([line.step({"vast": values})])
    with safe_open(line.folder / "model.safetensors", "pt") as file:
        assert torch.equal(file.get_tensor("vast").view(torch.int16), values.view(torch.int16))
    assert line.deltas[0].stat().st_size < 1000
    shutil.rmtree(line.folder)
