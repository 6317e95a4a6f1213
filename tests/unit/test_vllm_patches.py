"""vLLM is patched in two files, and each patch names a test. The patches that need no engine are tested here."""

import ast
import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import rollq_worker.engines.vllm
from tests.support.models import make_tokenizer

ADAPTER = Path(rollq_worker.engines.vllm.__file__).parent
PATCHES = ("patches.py", "rank_patches.py")
TESTS = Path(__file__).parents[1]

# The adapter may assign to the fields of these variables, and of no others.
ITS_OWN = {"self", "self._trace", "engine", "call", "layout", "watch", "os"}
ITS_OWN |= {"self._stand_in", "self._node(tensor)", "node", "to"}
OF_TRANSFORMERS_OR_TORCH = {"operation", "weight"}
PASSED_IN = {"flags", "params", "whole", "step"}
PASSED_ON = {"final", "output"}
ASSIGNABLE = ITS_OWN | OF_TRANSFORMERS_OR_TORCH | PASSED_IN | PASSED_ON


def changed_objects(code):
    """The objects whose attributes the code sets, deletes or stores items in."""
    for node in ast.walk(ast.parse(code)):
        match node:
            case ast.Attribute(owner, _, ast.Store() | ast.Del()):
                yield ast.unparse(owner)
            case ast.Subscript(ast.Attribute(owner), _, ast.Store() | ast.Del()):
                yield ast.unparse(owner)
            case ast.Call(ast.Name("setattr" | "delattr" | "vars"), [owner, *_]):
                yield ast.unparse(owner)
            case ast.Call(ast.Attribute(ast.Attribute(owner, "__dict__"))):
                yield ast.unparse(owner)


def test_each_way_of_patching_is_noticed():
    code = "a.x = 1; self.b.x += 1; del c.x; d.x[:] = []; setattr(e, 'x', 1); vars(f)['x'] = 1; g.__dict__.clear()"
    assert sorted(changed_objects(code)) == ["a", "c", "d", "e", "f", "g", "self.b"]


def test_no_other_file_assigns_to_an_object_of_vllm():
    files = [file for file in ADAPTER.glob("*.py") if file.name not in PATCHES]
    found = {(file.name, owner) for file in files for owner in changed_objects(file.read_text())}
    assert not {(file, owner) for file, owner in found if owner not in ASSIGNABLE}, "move this to patches.py"


def test_each_patch_names_a_test_that_exists():
    tests = {name for file in TESTS.rglob("test_*.py") for name in re.findall(r"def (test_\w+)", file.read_text())}
    for patch in (node for name in PATCHES for node in ast.parse((ADAPTER / name).read_text()).body):
        if isinstance(patch, ast.FunctionDef) and not patch.name.startswith("_"):
            assert ast.get_docstring(patch).rpartition("Test: ")[2] in tests, patch.name


@pytest.fixture
def patches():
    from rollq_worker.engines.vllm import patches

    return patches


@pytest.mark.vllm
def test_without_metrics_only_the_other_loggers_stay(patches):
    from vllm.v1.metrics.loggers import PrometheusStatLogger

    manager = SimpleNamespace(stat_loggers=["meter", mock.Mock(PrometheusStatLogger)])
    patches.drop_prometheus(SimpleNamespace(logger_manager=manager))
    assert manager.stat_loggers == ["meter"]


@pytest.mark.vllm
def test_the_metrics_of_evicted_adapters_go(patches):
    from prometheus_client import Gauge
    from vllm.v1.metrics.loggers import PrometheusStatLogger

    (gauge := Gauge("lora", "", ["running_lora_adapters"], registry=None)).labels("old").set(1)
    manager = SimpleNamespace(stat_loggers=["meter", mock.Mock(PrometheusStatLogger, gauge_lora_info=gauge)])
    patches.forget_adapter_metrics(SimpleNamespace(logger_manager=manager))
    assert not gauge.collect()[0].samples


@pytest.mark.vllm
async def test_an_engine_error_is_answered_with_its_own_cause(patches):
    from fastapi import FastAPI, Request
    from vllm.entrypoints.serve.exception_handling.handlers.vllm_error import engine_error_handler
    from vllm.v1.engine.exceptions import EngineGenerateError

    app = FastAPI()
    app.state.args = SimpleNamespace(log_error_stack=False)
    app.state.engine_client = SimpleNamespace(errored=True, is_running=False)
    patches.add_a_stand_in_server(app)
    response = await engine_error_handler(Request({"type": "http", "app": app}), EngineGenerateError("a kernel failed"))
    assert response.status_code == 500 and b"a kernel failed" in response.body


@pytest.mark.vllm
def test_logprobs_are_kept_without_their_texts(patches):
    from vllm import SamplingParams
    from vllm.v1.engine.logprobs import LogprobsProcessor
    from vllm.v1.outputs import LogprobsLists

    request = SimpleNamespace(sampling_params=SamplingParams(logprobs=0))
    logprobs = LogprobsProcessor.from_new_request(make_tokenizer(), request)
    patches.skip_logprob_texts(SimpleNamespace(logprobs_processor=logprobs))
    logprobs._update_sample_logprobs(LogprobsLists(np.array([[70]]), np.array([[-0.5]]), np.array([1])))
    assert [(entry.logprob, entry.decoded_token) for entry in logprobs.logprobs[0].values()] == [(-0.5, None)]


@pytest.mark.vllm
def test_weights_that_a_layer_has_joined_follow_an_update():
    import torch
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

    from rollq_worker.engines.vllm.rank_patches import refresh_lazy_copies

    layer = torch.nn.Module()
    layer.gate, layer.shared_expert_gate = torch.nn.Linear(4, 3), torch.nn.Linear(4, 1)
    with torch.inference_mode():
        layer._combined_gate_weight = None
        MoERunner._maybe_fuse_gate_weights(layer)
    joined = layer._combined_gate_weight
    layer.gate.weight.data.fill_(2), layer.shared_expert_gate.weight.data.fill_(3)
    refresh_lazy_copies(layer)
    assert layer._combined_gate_weight is joined and joined[:, 0].tolist() == [2, 2, 2, 3]
