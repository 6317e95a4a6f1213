"""Modules that have moved keep their old names, because programs import them and pickles name them."""

import sys

from rollq import convergence
from rollq.client import batch, sync
from rollq.training import collate, session, stream, trajectory

_BY_OLD_NAME = {
    "batch": batch,
    "session": session,
    "settling": convergence,
    "stream": stream,
    "sync": sync,
    "tensors": collate,
    "trajectory": trajectory,
}
for name, module in _BY_OLD_NAME.items():
    sys.modules[f"rollq.{name}"] = module
    # Python sets this attribute only for a module that it loads itself, and `import rollq.batch` relies on it.
    setattr(sys.modules["rollq"], name, module)
