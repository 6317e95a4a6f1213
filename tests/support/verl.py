"""Stand-ins for what verl and Ray hand to rollq's backend. tests/whole_runs has the real ones."""

import sys
from types import SimpleNamespace

import pytest

_DEFAULTS = {
    "trainer.use_v1": True,
    "trainer.default_local_dir": "checkpoints",
    "actor_rollout_ref.hybrid_engine": True,
    "model.lora_rank": 0,
    "model.lora_adapter_path": None,
    "rollout.prompt_length": 8,
    "rollout.response_length": 4,
    "rollout.max_model_len": None,
    "rollout.dtype": "bfloat16",
    "rollout.quantization": None,
    "rollout.logprobs_mode": "processed_logprobs",
    "rollout.full_determinism": False,
    "rollout.enable_rollout_routing_replay": False,
    "rollout.engine_kwargs.vllm": {"unset": None},
}


class Node(dict):
    def __getattr__(self, name):
        if name not in self:
            raise AttributeError(name)
        return self[name]


def verl_config(settings=None):
    root = Node()
    for path, value in (_DEFAULTS | (settings or {})).items():
        node, names = root, path.split(".")
        for name in ["actor_rollout_ref"] * (names[0] in ("model", "rollout")) + names[:-1]:
            node = node.setdefault(name, Node())
        node[names[-1]] = value
    return root


class Handle:
    def __init__(self, actor):
        self._actor = actor

    def __getattr__(self, name):
        return SimpleNamespace(remote=getattr(self._actor, name))


@pytest.fixture
def token_output(monkeypatch):
    monkeypatch.setitem(sys.modules, "verl.workers.rollout.replica", SimpleNamespace(TokenOutput=SimpleNamespace))
