"""The checks of `rollq verify`, as assertions."""

from rollq.verification.checks import Checks
from tests.support.models import TOLERANCE, long_prompt

PROMPTS = [long_prompt(seed).tolist() for seed in range(2)]


async def assert_checks_pass(client, model, source, folder, *, experts, adapter, dtype="float32", requeues=False):
    (worker,) = (await client.status()).workers
    assert worker.engine_config.dtype == dtype
    checks = Checks(client, worker, model, str(source), PROMPTS, folder, 120)
    findings = []
    async for finding in checks.run():
        findings.append(finding)
        # The checks of requeues come last.
        if finding.check == "delta" and not requeues:
            break
    checks._variants.become(0)
    print(*findings, sep="\n")
    assert len(findings) == (10 if requeues else 8)
    assert [finding for finding in findings if finding.problem] == []
    assert [finding.check for finding in findings if finding.skipped] == ([] if adapter else ["adapter"])
    for finding in (finding for finding in findings if not finding.skipped):
        assert finding.gap_to_other_weights > 2 * finding.mean_gap
        assert (finding.equal_experts is not None) == experts
        if dtype == "float32":
            assert finding.largest_gap < TOLERANCE and finding.equal_experts in (None, 1.0)
