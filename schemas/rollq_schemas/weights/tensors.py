"""What both ends of a weight update need to handle tensors. Imports torch."""

import contextlib
from typing import Any

import torch


def on_device(device: Any) -> Any:
    """The current GPU is a setting of each thread."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")
