"""Worker extensions that make vLLM fail."""

import os
from pathlib import Path

SPOILED = "layers.1.self_attn.o_proj.weight"


class Sabotage:
    """It spoils updates, and leaves the starting weights alone."""

    def __init_subclass__(cls):
        from vllm.v1.worker.gpu_worker import Worker

        honest, reloads = Worker.reload_weights, []

        def reload_weights(self, weights_iterator):
            reloads.append(1)
            how = os.environ["SABOTAGE"].split()[len(reloads) - 1 :][:1]
            if how == ["ignore"]:
                return list(weights_iterator)
            tensors = ((name, tensor) for name, tensor in weights_iterator if how != ["skip"] or SPOILED not in name)
            scaled = (
                (name, tensor * 0.9 if how == ["scale"] and SPOILED in name else tensor) for name, tensor in tensors
            )
            return honest(self, weights_iterator=scaled)

        Worker.reload_weights = reload_weights


class FailedStart:
    """One start fails with the text of the file that ERROR_FILE names."""

    def __init_subclass__(cls):
        from vllm.v1.worker.gpu_worker import Worker

        def fail(*_, **__):
            raise ValueError(text)

        if (file := Path(os.environ["ERROR_FILE"])).exists():
            text, Worker.load_model = file.read_text(), fail
            file.unlink()
