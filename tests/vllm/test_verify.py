"""`rollq verify`, as a user runs it."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.models import make_model, save_model
from tests.support.vllm_flags import ENGINE_FLAGS, OWN_PROCESS, SMOLLM
from tests.support.workers import BIN, python_path


def verify(*arguments, **variables):
    command = [BIN / "rollq", "verify", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables, check=False)


@pytest.mark.extra_models
def test_it_fails_on_a_load_that_is_sabotaged(tmp_path):
    folder = save_model(make_model("dense", 0), tmp_path)
    flags = (*ENGINE_FLAGS, "--worker-extension-cls", "tests.vllm.sabotage.Sabotage")
    # One word for each load. The second is the worker's way back from the refused first.
    variables = {"SABOTAGE": "skip honest scale honest ignore", "PYTHONPATH": python_path(Path(__file__).parents[2])}
    done = verify("--model", folder, "--json", "--", *flags, **OWN_PROCESS, **variables)
    assert done.returncode == 1, done.stderr
    report = json.loads(done.stdout)
    Path(report["log"]).unlink()
    problems = {check["check"]: check["problem"] for check in report["checks"] if check["problem"]}
    assert problems.keys() == {"publish_model", "send_weights", "interrupt", "update_weights"} and not report["passed"]
    # The worker itself notices what is left out. Only transformers can tell wrong values.
    assert "did not load all of model.layers.1.self_attn.o_proj.weight" in problems["publish_model"]
    assert "stays at version 0" in problems["publish_model"]
    assert "logprobs differ from transformers'" in problems["send_weights"]
    assert "wrote none" in problems["update_weights"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--model", "/no/such/folder"), "there is no folder"),
        (("--model", "s3://bucket/model"), "copy it to a folder"),
        (("--model", "m", "stray"), "after a lone --"),
    ],
)
def test_what_cannot_be_checked_is_an_error(arguments, words, tmp_path):
    done = verify(*arguments, TMPDIR=str(tmp_path))
    assert done.returncode == 2 and words in done.stderr


@pytest.mark.extra_models
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("model", [SMOLLM, "ibm-granite/granite-3.1-1b-a400m-instruct"])
def test_it_passes_on_trained_models_with_default_flags(model):
    done = verify("--model", model)
    print(done.stdout)
    assert done.returncode == 0 and done.stdout.count(" ok") == 9, done.stderr
    assert ("%" in done.stdout) == ("granite" in model)
