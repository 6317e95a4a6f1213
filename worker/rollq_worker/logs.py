"""The worker's log."""

import logging

from rollq_worker.settings import Settings


def configure_logging(settings: Settings) -> None:
    log = logging.getLogger("rollq")
    if not log.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        log.propagate = False
    # At INFO arq prints every job's arguments, prompts included.
    logging.getLogger("arq").setLevel(logging.WARNING)
