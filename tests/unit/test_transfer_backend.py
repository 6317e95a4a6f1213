"""Choosing between NCCL and gloo, as far as that shows without a GPU."""

import ctypes
import os
from types import SimpleNamespace

import torch

from rollq_schemas.weights.transfer import Hello, choose_backend, nccl_release


def test_the_release_of_nccl_is_that_of_the_loaded_library(monkeypatch):
    def load(name, mode):
        if name not in loaded or not mode & os.RTLD_NOLOAD:
            raise OSError(name)
        return SimpleNamespace(ncclGetVersion=lambda code: setattr(code._obj, "value", loaded[name]))

    loaded = {}
    monkeypatch.setattr(torch.cuda.nccl, "version", lambda: (2, 28, 9))
    monkeypatch.setattr(ctypes, "CDLL", load)
    assert nccl_release(torch.device("cuda")) == "2.28.9"
    loaded["libnccl.so.2"] = 23004
    assert nccl_release(torch.device("cuda")) == "2.30.4"


def test_a_fall_back_to_gloo_is_logged_once_with_its_reason(caplog):
    for _ in range(2):
        assert choose_backend(Hello(1, "a", "2.1.0"), [Hello(1, "b", "2.2.0")]) == "gloo"
    assert choose_backend(Hello(1, None), [Hello(1, None)]) == "gloo"
    (message,) = caplog.messages
    assert "gloo" in message and "the trainer has NCCL 2.1.0 and a worker has 2.2.0" in message
