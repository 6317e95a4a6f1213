"""Each task page of the manual, from top to bottom in one shell, with the real model that it names."""

import contextlib
import os
import re
import signal
import subprocess
import tempfile

import pytest

from tests.support.releases import ROOT
from tests.support.servers import free_port

pytestmark = [pytest.mark.extra_models, pytest.mark.vllm, pytest.mark.timeout(900)]

# These pages ask for a real model, and the others make do with the simulated engine.
WITH_A_MODEL = ("trainers", "loop", "weights")
OTHERS = ("install", "concepts", "agents", "datasets", "runs", "fleet", "troubleshooting")


def commands(text):
    found = re.findall(r"^```(sh|python)\n(.*?)^```", text, re.M | re.S)
    return "".join(
        code if kind == "sh" else f"cat > block.py <<'BLOCK'\n{code}BLOCK\npython block.py\n" for kind, code in found
    )


@pytest.mark.parametrize("page", [*OTHERS, *WITH_A_MODEL])
def test_a_page_runs_from_top_to_bottom(page, tmp_path):
    sections = {
        part.partition("\n")[0]: commands(part) for part in (ROOT / "docs/install.md").read_text().split("\n## ")
    }
    script = commands((ROOT / "docs" / f"{page}.md").read_text())
    if page != "install":
        start = sections["Start Redis and a worker"] + sections["Use a real model"] * (page in WITH_A_MODEL)
        script = start + script + sections["Clean up"]
    # The manual's ports may be taken on this machine. Redis stays a child, so that it ends with the shell's group.
    ports = {"6400": free_port(), "8000": free_port(), "9400": (metrics := free_port()), "9401": metrics + 1}
    script = script.replace("gateway --control", "gateway --port 8000 --control").replace(
        " --daemonize yes", " > /dev/null & disown"
    )
    script = re.sub(rf"\b({'|'.join(ports)})\b", lambda port: str(ports[port[0]]), script)
    with (tmp_path / "log").open("w") as log:
        # A socket's path has 107 characters at most, and vLLM would put its own into the test's long TMPDIR.
        variables = {"TMPDIR": str(tmp_path), "VLLM_RPC_BASE_PATH": tempfile.gettempdir()}
        options = {"cwd": ROOT, "env": os.environ | variables, "start_new_session": True}
        shell = subprocess.Popen(["bash", "-exc", script], stdout=log, stderr=log, **options)
    try:
        assert shell.wait(800) == 0, (tmp_path / "log").read_text()[-5000:]
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
