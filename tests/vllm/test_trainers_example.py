import argparse
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from rollq import SyncClient
from tests.support.models import TOLERANCE
from tests.support.stores import BUCKET, S3Server

EXAMPLE = Path(__file__).parents[2] / "examples" / "grpo.py"


async def test_the_examples_loop_samples_from_the_weights_that_it_trains(dense, tmp_path, capsys):
    version, folder = dense.next_checkpoint()
    await dense.client.update_weights(version, folder, rollback=True)
    train = runpy.run_path(str(EXAMPLE))["train"]
    # In this model's larger vocabulary the example's reward is too rare to move the weights in three steps.
    train.__globals__["rewards_of"] = lambda group: [(r.token_ids % 2).mean() for r in group.rollouts]

    def gaps(no_publish):
        args = argparse.Namespace(seed=0, steps=3, max_staleness=0, no_publish=no_publish)
        train(client, dense.models[version], tmp_path, args)
        output = capsys.readouterr().out
        assert re.fullmatch(r"reward [01]\.\d+ -> [01]\.\d+", output.splitlines()[-1])
        return [float(gap) for gap in re.findall(r"logprob_gap (\S+)", output)]

    try:
        with SyncClient(dense.fleet.url, dense.fleet.queue) as client:
            published, unpublished = gaps(no_publish=False), gaps(no_publish=True)
    finally:
        await dense.client.update_weights(*dense.next_checkpoint(), rollback=True)
    assert max(published) < TOLERANCE < unpublished[-1]


@pytest.mark.extra_models
def test_the_example_learns_from_deltas_through_an_s3_server(tmp_path):
    with S3Server(tmp_path / "s3") as s3:
        output = subprocess.check_output([sys.executable, EXAMPLE, "--deltas", f"s3://{BUCKET}/grpo"], text=True)
        assert any(name.endswith(".delta.safetensors") for name in s3.names("grpo"))
    print(output.splitlines()[-1])
    first, last = map(float, re.fullmatch(r"reward (\S+) -> (\S+)", output.splitlines()[-1]).groups())
    assert first < 0.2 and last > 0.7
    assert max(map(float, re.findall(r"logprob_gap (\S+)", output))) < TOLERANCE


@pytest.mark.extra_models
def test_the_agent_learns_to_use_its_tool():
    output = subprocess.check_output([sys.executable, EXAMPLE.with_name("agent_grpo.py")], text=True)
    first, last = map(float, re.fullmatch(r"reward (\S+) -> (\S+)", output.splitlines()[-1]).groups())
    assert last > first + 0.2
    assert max(map(float, re.findall(r"logprob_gap (\S+)", output))) < TOLERANCE


@pytest.mark.extra_models
@pytest.mark.parametrize("flags", [[], ["--no-publish"]], ids=["publishing", "control"])
def test_two_ranks_distil_the_teacher_into_the_served_student(flags):
    output = subprocess.check_output([sys.executable, EXAMPLE.with_name("distill.py"), *flags], text=True)
    first, last = map(float, re.fullmatch(r"kl (\S+) -> (\S+)", output.splitlines()[-1]).groups())
    if flags:
        assert last > 0.8 * first
    else:
        assert last < 0.5 * first
        assert max(map(float, re.findall(r"logprob_gap (\S+)", output))) < TOLERANCE
