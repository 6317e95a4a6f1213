"""The check against vLLM's source finds each kind of mismatch."""

import importlib.util
from pathlib import Path

from scripts.check_vllm_api import Source, check_file

CODE = """
from vllm.inputs import tokens_input, gone
from vllm.sampling_params import SamplingParams
SamplingParams(max_tokens=1, best_of_none=2)
tokens_input()
llm.pause_generation(mode="keep", clear=True)
llm.resume_generation(1)
output.token_ids, output.router_rows
parser.set_defaults(seed=1, no_such_flag=2)
"""


def test_each_kind_of_mismatch_is_found():
    installed = Source(Path(importlib.util.find_spec("vllm").origin).parents[1])
    assert {name: problem for _, name, problem in check_file(CODE, installed) if problem} == {
        "vllm.inputs.gone": "does not exist",
        "SamplingParams": "has no field best_of_none",
        "tokens_input": "needs the argument prompt_token_ids",
        "llm.pause_generation": "takes no argument clear",
        "llm.resume_generation": "takes only 0 positional arguments",
        "output.router_rows": "does not exist",
        "--no_such_flag": "does not exist",
    }
