"""Check rollq's use of vLLM against the source of an official wheel, as a worker does with its own at its start.

Usage: check_vllm_api.py VERSION, or the path of a wheel or of a folder that holds the `vllm` package.
"""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from rollq_worker.engines.vllm.internals import VllmSource, uses_of_vllm


def check(root: Path | zipfile.Path) -> int:
    uses = uses_of_vllm(VllmSource(root))
    misfits = [use for use in uses if use.problem]
    print(*misfits, f"{len(uses)} uses of vLLM checked, {len(misfits)} do not fit", sep="\n")
    return 1 if misfits else 0


def main(target: str) -> int:
    if Path(target).exists():
        return check(Path(target) if Path(target).is_dir() else zipfile.Path(target))
    with tempfile.TemporaryDirectory() as folder:
        download = ["download", "-q", "--no-deps", "--only-binary", ":all:", "-d", folder, f"vllm=={target}"]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
        return check(zipfile.Path(next(Path(folder).glob("*.whl"))))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
