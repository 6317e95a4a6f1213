"""Choosing between NCCL and TCP, and filling buckets, as far as that shows without a GPU."""

import torch

from rollq.weights.export import Rounding
from rollq.weights.groups import reached_by_nccl
from rollq.weights.sending import buckets
from rollq.weights.tensors import TensorSource
from rollq_schemas.weights.transfer import Gpu


def test_nccl_reaches_only_gpus_of_their_own_with_the_trainers_release():
    workers = {
        "sound": [Gpu("b", 22900), Gpu("c", 22900)],
        "beside the trainer": [Gpu("d", 22900), Gpu("a", 22900)],
        "beside another": [Gpu("c", 22900)],
        "newer": [Gpu("e", 22900), Gpu("f", 23000)],
        "without": [Gpu("g", None)],
        "on a cpu": [None],
        "sound too": [Gpu("h", 22900)],
    }
    assert reached_by_nccl(Gpu("a", 22900), workers) == ["sound", "sound too"]
    assert reached_by_nccl(None, workers) == reached_by_nccl(Gpu("a", None), workers) == []


def test_a_fall_back_to_tcp_is_logged_once_with_its_reason(caplog):
    for _ in range(2):
        assert not reached_by_nccl(Gpu("a", 20100), {"newer": [Gpu("b", 20200)], "on a cpu": [None]})
    (message,) = caplog.messages
    assert "TCP" in message and "the trainer has NCCL 20100 and a worker has 20200" in message


def test_a_bucket_exceeds_its_limit_only_for_one_matrix_and_never_holds_fused_experts():
    tensors = {"experts": torch.randn(5, 32, 16), "conv": torch.randn(64, 1, 4), "embedding": torch.randn(100, 16).T}
    packed = list(buckets(TensorSource(tensors), 2048, Rounding(torch.bfloat16)))
    assert [[name for name, _ in bucket] for bucket in packed] == [
        ["experts[0/5]", "experts[1/5]"],
        ["experts[2/5]", "experts[3/5]"],
        ["experts[4/5]", "conv"],
        ["embedding"],
    ]
    sent = [tensor for bucket in packed for _, tensor in bucket]
    assert torch.equal(torch.stack(sent[:5]), tensors["experts"].bfloat16())
    assert all(tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in sent)
