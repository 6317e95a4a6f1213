"""The check against vLLM's source finds each kind of mismatch, and a worker does not start with one."""

import ast
import os
import shutil
from pathlib import Path

import pytest

from rollq_schemas.limits import NEWEST_VLLM
from rollq_worker.engines.vllm import internals
from rollq_worker.engines.vllm.internals import FileCheck, VllmSource, uses_of_vllm
from scripts.official_vllm import folder_of
from tests.support.workers import python_path, worker_command

CODE = """
from vllm.inputs import tokens_input, gone
from vllm.sampling_params import SamplingParams
NAMES = ("seed", *("no_such_setting",))
SamplingParams(max_tokens=1, best_of_none=2)
tokens_input()
llm.pause_generation(mode="keep", clear=True)
anything.llm.resume_generation(1)
final.outputs, final.router_rows
parser.set_defaults(seed=1, no_such_flag=2)
any(getattr(params, name) for name in NAMES)
if hasattr(SamplingParams, "of_another_release"):
    params.of_another_release
else:
    params.of_this_release
"""


@pytest.fixture(scope="module")
def newest():
    return VllmSource(folder_of(NEWEST_VLLM))


def test_each_kind_of_mismatch_is_found(newest):
    assert {use.name: use.problem for use in FileCheck("a.py", CODE, newest).uses() if use.problem} == {
        "vllm.inputs.gone": "does not exist",
        "SamplingParams": "has no field best_of_none",
        "tokens_input": "needs the argument prompt_token_ids",
        "AsyncLLM.pause_generation": "takes no argument clear",
        "AsyncLLM.resume_generation": "takes only 0 positional arguments",
        "RequestOutput.router_rows": "does not exist",
        "AsyncEngineArgs.no_such_flag": "does not exist",
        "SamplingParams.no_such_setting": "does not exist",
        "SamplingParams.of_this_release": "does not exist",
    }


def test_every_private_name_of_vllm_that_rollq_uses_is_checked(newest):
    nodes = (
        node for file in Path(internals.__file__).parent.glob("*.py") for node in ast.walk(ast.parse(file.read_text()))
    )
    own = ("self", "super()")
    foreign = {node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in own}
    private = {name for name in foreign if name.startswith("_") and not name.endswith("__")}
    of_other_libraries = {"_buffers", "_cdata", "_from_config", "_modules", "_parameters", "_replace"}
    checked = {use.name.rpartition(".")[2] for use in uses_of_vllm(newest)}
    assert {"_new_completion_output"} < private - of_other_libraries <= checked


def test_no_class_goes_unchecked_because_its_variable_was_renamed(newest):
    checked = {use.name.partition(".")[0] for use in uses_of_vllm(newest)}
    assert {path.rpartition(".")[2] for path in internals._RECEIVERS} - checked == set()


def test_a_worker_on_a_gpu_does_not_depend_on_the_cpu_backend(newest):
    cpu_only = {use.name: use.only_on_a_cpu for use in uses_of_vllm(newest)}
    assert cpu_only["PunicaWrapperCPU._apply_shrink"] and not cpu_only["RequestState._new_completion_output"]


async def test_a_worker_names_what_a_release_has_changed_and_does_not_join(client, fleet, tmp_path):
    package = tmp_path / "site" / "vllm"
    ignore = shutil.ignore_patterns("__pycache__", "*.json", "*.so")
    shutil.copytree(folder_of(NEWEST_VLLM) / "vllm", package, copy_function=os.symlink, ignore=ignore)
    file = package / "v1" / "engine" / "output_processor.py"
    code = file.read_text().replace("packed_logprobs", "step_logprobs").replace("external_req_id", "outer_id")
    file.unlink()
    file.write_text(code)
    worker = fleet.run(
        worker_command(fleet.url, fleet.queue, model=tmp_path), {"PYTHONPATH": python_path(package.parent)}
    )
    assert await worker.exit_status() != 0 and (await client.status()).model is None
    assert "OutputProcessor.process_outputs takes no argument packed_logprobs (" in worker.log
    assert "RequestState.external_req_id does not exist" in worker.log
