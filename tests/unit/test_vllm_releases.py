"""Decisions that depend on a release of vLLM or on a GPU, made on stand-ins for what this machine lacks."""

import contextlib
import os
import socket
import tomllib
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from rollq.weights.sending import routable_host
from rollq_schemas.limits import NEWEST_VLLM, OLDEST_VLLM
from rollq_worker.engines.vllm import launch
from rollq_worker.settings import Settings

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.vllm


@pytest.fixture
def vllm():
    with mock.patch.dict(os.environ):
        import vllm.platforms

        yield vllm


def test_the_gpu_extra_admits_the_releases_that_are_checked():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert f"vllm>={OLDEST_VLLM},<={NEWEST_VLLM}" in extras["gpu"]
    assert f"=vllm/vllm-openai:v{NEWEST_VLLM}\n" in (ROOT / "Dockerfile").read_text()
    checked = (ROOT / "Makefile").read_text().partition("VLLM_RELEASES := ")[2].splitlines()[0].split()
    assert (checked[0], checked[-1]) == (OLDEST_VLLM, NEWEST_VLLM)


@pytest.mark.parametrize(
    ("release", "warns"), [("0.30.0+cpu", False), ("0.36.0", False), ("0.36.1", True), ("1.0", True)]
)
def test_a_worker_on_a_newer_release_says_so(vllm, monkeypatch, caplog, release, warns):
    monkeypatch.setattr(vllm, "__version__", release)
    launch.warn_of_an_untried_release()
    assert ("rollq verify" in caplog.text) == warns


@pytest.mark.parametrize(
    ("error", "goes_on"),
    [
        ("CUDA out of memory", False),
        ("Engine core initialization failed. See root cause above.", False),
        ("Routed-experts capture is not supported with monolithic MoE kernel X.", True),
        ("--enable-return-routed-experts is incompatible with pipeline parallelism (PP > 1).", True),
    ],
)
def test_a_failed_start_turns_the_capture_of_experts_off_only_if_that_is_its_cause(vllm, monkeypatch, error, goes_on):
    from vllm.engine.arg_utils import AsyncEngineArgs

    from rollq_worker.engines.vllm import engine

    build = mock.Mock(side_effect=[RuntimeError(error), ("engine", "readings")])
    config = mock.Mock(is_moe=True, is_diffusion=False, quantization=None, hf_config=None)
    monkeypatch.setattr(engine, "build_llm", build)
    monkeypatch.setattr(AsyncEngineArgs, "create_model_config", lambda _: config)
    with contextlib.nullcontext() if goes_on else pytest.raises(Exception, match=error):
        assert error in launch._build(Settings(), Path())[2]
    assert [call.args[0].enable_return_routed_experts for call in build.call_args_list] == [True, False][: 1 + goes_on]


def test_experts_of_an_fp8_model_are_not_captured_on_blackwell_before_0_32(vllm, monkeypatch):
    def check(release, capability, quantization):
        monkeypatch.setattr(vllm, "__version__", release)
        platform = SimpleNamespace(has_device_capability=lambda least: capability >= least)
        with mock.patch.object(vllm.platforms, "_current_platform", platform):
            return launch.why_capture_goes_stale(SimpleNamespace(quantization=quantization, hf_config=None))

    for healthy in (("0.32.0", 100, "fp8"), ("0.31.0", 90, "fp8"), ("0.31.0", 100, None)):
        assert check(*healthy) is None
    assert "stale experts" in check("0.31.0", 100, "fp8")


def test_a_trainer_does_not_offer_the_loopback_address_of_its_host_name(monkeypatch):
    monkeypatch.setattr(socket, "gethostbyname", lambda _: "127.0.1.1")
    with mock.patch("socket.socket") as route:
        route.return_value.__enter__.return_value.getsockname.return_value = ("10.1.2.3", 5)
        assert routable_host() == "10.1.2.3"
        route.return_value.__enter__.return_value.connect.side_effect = OSError("no route")
        assert routable_host() == "127.0.0.1"
