"""verl has no CPU platform, so this adds one through its registry. Each of Ray's processes imports it with verl."""

import contextlib
from types import SimpleNamespace

import torch
import torch.distributed as dist
from verl.plugin.platform.platform_base import PlatformBase
from verl.plugin.platform.platform_manager import PlatformRegistry, set_platform


def returning(value):
    return lambda *_, **__: value


_MEMORY = ("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved")
_DEVICE = vars(torch.cpu) | dict.fromkeys((*_MEMORY, "empty_cache", "reset_peak_memory_stats"), returning(0))
_DEVICE |= {name: getattr(torch, name) for name in ("get_rng_state", "set_rng_state", "manual_seed")}
_DEVICE |= {"mem_get_info": returning((1, 1)), "get_device_name": returning("CPU"), "ipc_collect": returning(None)}


@PlatformRegistry.register(platform="cpu")
class Platform(PlatformBase):
    device_name = vendor_name = "cpu"
    device_module = SimpleNamespace(**_DEVICE)
    manual_seed = manual_seed_all = staticmethod(torch.manual_seed)
    set_device = synchronize = empty_cache = set_allocator_settings = returning(None)
    cudart = profiler_start = profiler_stop = is_ipc_supported = returning(None)
    is_available, device_count, current_device = returning(True), returning(1), returning("cpu")
    get_device_capability = returning((None, None))
    nvtx_range = returning(contextlib.nullcontext())
    communication_backend_name = returning("gloo")
    # Ray hands out as many GPUs as it is told there are.
    ray_resource_name, visible_devices_envvar = returning("GPU"), returning("CUDA_VISIBLE_DEVICES")
    ray_noset_envvars = returning([])


set_platform(Platform())

# verl names one backend for the CPU and one for the device, and torch refuses to have the CPU named twice.
_init_process_group = dist.init_process_group
dist.init_process_group = lambda backend=None, **options: _init_process_group("gloo", **options)
