"""What verl's own server reads from its config. This needs no verl, since only the type of the output is verl's."""

import sys
from types import SimpleNamespace
from unittest import mock

from rollq.integrations.verl import ServerClient


async def test_ignore_eos_and_full_determinism_are_honoured(client, fleet, caplog):
    await fleet.start()
    config = SimpleNamespace(prompt_length=8, response_length=16, ignore_eos=True, full_determinism=True, seed=3)
    adapter = ServerClient(fleet.url, fleet.queue, config=config)
    with mock.patch.dict(sys.modules, {"verl.workers.rollout.replica": SimpleNamespace(TokenOutput=SimpleNamespace)}):
        first, again, other = [
            (await adapter.generate(id, prompt_ids=[1], sampling_params={})).token_ids
            for id in ("det-0", "det-0", "det-1")
        ]
    await adapter.close()
    assert first == again != other and len(first) == 16
    assert all('"ignore_eos":true' in job.settings for job in await client.jobs())
    assert "not applied" not in caplog.text
    ServerClient(prompt_length=8, response_length=16)
    assert "full_determinism are not applied" in caplog.text
