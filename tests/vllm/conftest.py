"""Real vLLM workers, a dense and a MoE one of each build, shared by tests because each takes a while to start."""

import itertools
from functools import partial

import pytest

from rollq import Client
from tests.support.families import FAMILIES, make_family, save_as_on_the_hub
from tests.support.models import make_model, save_model
from tests.support.vllm_flags import ENGINE_FLAGS, ENVIRONMENT, PARSERS, REASONING, environment_of
from tests.support.workers import Fleet


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.vllm)
    item.add_marker(pytest.mark.timeout(600), append=True)


class Rig:
    """A queue with a worker on it, and the transformers model of every version that it was given."""

    def __init__(self, kind, client, fleet, environment=ENVIRONMENT, flags=ENGINE_FLAGS):
        self.environment, self.flags = environment, flags
        self.kind, self.client, self.fleet = kind, client, fleet
        self._make = make_family if kind in FAMILIES else make_model
        self._save = partial(save_as_on_the_hub, kind) if kind in FAMILIES else save_model
        self.models = {0: self._make(kind, 0)}
        self.first_folder = self._save(self.models[0], fleet.folder / "v0")
        self._versions = itertools.count(1)

    async def start_worker(self, *flags, **options):
        options = {"engine": "vllm", "model": self.first_folder, "slots": 16, "checkpoint_interval": 0.1} | options
        methods = "rollq_moe_layers,weight_digests,computed_tokens,pretend_a_gpu,transfer_peak"
        options = {"fetch_patience": 0.2, "allow_rpc": methods} | options
        flags = (*self.flags, *flags, "--worker-extension-cls", "tests.vllm.engine_weights.Extension")
        return await self.fleet.spawn(self.client, *flags, environment=self.environment, **options)

    def next_model(self):
        version = next(self._versions)
        self.models[version] = self._make(self.kind, version)
        return version, self.models[version]

    async def serve(self):
        """Publish the next checkpoint whatever version the queue is at, and return its model."""
        version, folder = self.next_checkpoint()
        await self.client.update_weights(version, folder, rollback=True)
        return self.models[version]

    def next_version(self):
        return next(self._versions)

    def next_checkpoint(self, **options):
        version, model = self.next_model()
        return version, self._save(model, self.fleet.folder / f"v{version}", **options)


async def _rig(kind, server, folder, *flags, setup=None, **options):
    queue = folder.name
    async with Client(server.url, queue) as client, Fleet(server.url, queue, folder) as fleet:
        rig = Rig(kind, client, fleet, **setup or {})
        rig.worker = await rig.start_worker(*flags, **options)
        yield rig


@pytest.fixture(scope="package")
async def dense(shared_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dense")
    profiler = ("--profiler-config.profiler", "torch", "--profiler-config.torch_profiler_dir", folder / "traces")
    flags = ("--enable-lora", "--max-loras", "2", *profiler, "--trust-request-chat-template", *REASONING)
    resolver = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_LORA_RESOLVER_CACHE_DIR": str(folder)}
    async for rig in _rig("dense", shared_server, folder, *flags, setup={"environment": ENVIRONMENT | resolver}):
        yield rig


@pytest.fixture(scope="package")
async def moe(shared_server, tmp_path_factory):
    # 40 blocks of 128 tokens, so that a few long rollouts preempt each other.
    flags = (
        "--num-gpu-blocks-override",
        "40",
        "--served-model-name",
        "policy",
        "alias",
        "--return-tokens-as-token-ids",
        "--hf-token",
        "hf_unused",
        *PARSERS,
    )
    async for rig in _rig("moe", shared_server, tmp_path_factory.mktemp("moe"), *flags, cap_max_tokens="true"):
        yield rig


@pytest.fixture(
    scope="package",
    params=[
        ("qwen2.5-vl", "rebuild"),
        pytest.param(("qwen2.5-vl", "official"), marks=pytest.mark.extra_models),
        pytest.param(("qwen3-vl-moe", "rebuild"), marks=pytest.mark.extra_models),
        pytest.param(("gemma3", "rebuild"), marks=pytest.mark.extra_models),
    ],
    ids="-".join,
)
async def vision(request, shared_server, tmp_path_factory):
    family, build = request.param
    flags = ("--max-model-len", "1024", "--limit-mm-per-prompt.video", "0", "--served-model-name", "policy", *PARSERS)
    flags += ("--allowed-media-domains", "127.0.0.1", "--trust-request-chat-template")
    setup = {"environment": environment_of(build)}
    async for rig in _rig(family, shared_server, tmp_path_factory.mktemp("vision"), *flags, setup=setup):
        if family == "gemma3":
            rig.models[0].register_forward_pre_hook(_with_causal_images, with_kwargs=True)
        yield rig


def _with_causal_images(model, args, inputs):
    """On a CPU, vLLM cannot let an image's tokens attend to the later ones."""
    return args, {name: value * 0 if name == "token_type_ids" else value for name, value in inputs.items()}


@pytest.fixture(autouse=True)
async def leave_rigs_serving(request):
    """So that one failed test does not take the rest with it."""
    yield
    for rig in {id(value): value for value in request.node.funcargs.values() if isinstance(value, Rig)}.values():
        await rig.client.cancel([job.id for job in await rig.client.jobs()])
        await rig.client.wake()
        await rig.client.resume()


@pytest.fixture(params=["dense", "moe"])
def rig(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def own_rig(client, fleet):
    """For tests that start and kill workers of their own."""
    return lambda kind, **options: Rig(kind, client, fleet, **options)


@pytest.fixture(scope="module")
async def official_moe(shared_server, tmp_path_factory):
    """With the flags and the scheduling that users get on a GPU. vLLM would compute it in half precision."""
    setup = {"environment": environment_of("official", async_scheduling=True), "flags": ("--dtype", "float32")}
    flags = ("--served-model-name", "policy", *PARSERS)
    async for rig in _rig("moe", shared_server, tmp_path_factory.mktemp("official"), *flags, setup=setup):
        yield rig


@pytest.fixture(scope="module")
async def official_dense(shared_server, tmp_path_factory):
    setup, folder = {"environment": environment_of("official")}, tmp_path_factory.mktemp("official")
    (adapters := folder / "adapters").mkdir()
    async for rig in _rig("dense", shared_server, folder, setup=setup, adapters=adapters):
        yield rig
