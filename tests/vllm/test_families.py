"""The checks of `rollq verify` on every family and both builds. Each needs an engine, so `make test-all` runs them."""

import base64
import itertools

import pytest
import transformers

from rollq import Job, Sampling
from rollq.verification.reference import measure
from tests.support.families import FAMILIES, make_family, save_as_on_the_hub
from tests.support.models import TOLERANCE, adapted, assert_matches
from tests.support.verification import PROMPTS, assert_checks_pass
from tests.support.vllm_flags import ENGINE_FLAGS, environment_of
from tests.support.waiting import freeze_after_progress
from tests.support.workers import worker_command

pytestmark = pytest.mark.extra_models

ROUTED = {"qwen3-moe", "mixtral", "deepseek-v3", "glm4-moe", "granite-moe", "gpt-oss", "minimax-m2", "qwen3-vl-moe"}
# What vLLM's CPU kernels rule out.
ONLY_IN_BFLOAT16 = {("qwen3.5", "rebuild"), ("qwen3.5", "official"), ("gpt-oss", "rebuild")}
WITHOUT_LORA = ROUTED | {"gpt2"}
WITHOUT_PREFIX_CACHE = {("deepseek-v3", "official"), ("nemotron-h", "official")}
CANNOT_RUN = {("minimax-m2", "rebuild")}
# The Python of later releases needs newer CPU kernels for these models than there are.
NEWEST_THAT_RUNS = {("qwen3.5", "official"): "0.35.0", ("nemotron-h", "official"): "0.35.0"}

PAIRS = [pair for pair in itertools.product(FAMILIES, ("rebuild", "official")) if pair not in CANNOT_RUN]


@pytest.mark.parametrize(("family", "build"), PAIRS)
async def test_a_family_is_right_when_fresh_and_after_every_kind_of_update(client, fleet, tmp_path, family, build):
    model, dtype = make_family(family, 0), "bfloat16" if (family, build) in ONLY_IN_BFLOAT16 else "float32"
    start = save_as_on_the_hub(family, model, tmp_path / "start")
    flags = [*ENGINE_FLAGS, "--dtype", dtype, "--max-model-len", "1024", "--limit-mm-per-prompt.video", "0"]
    adapter = family not in WITHOUT_LORA
    flags += ["--enable-lora"] if adapter else []
    flags += ["--no-enable-prefix-caching"] if (family, build) in WITHOUT_PREFIX_CACHE else []
    # On a CPU with AMX, vLLM would choose an attention kernel that takes no float32.
    flags += ["--attention-backend", "CPU_MLA"] if family == "deepseek-v3" else []
    environment = environment_of(NEWEST_THAT_RUNS.get((family, build), build))
    worker = await fleet.spawn(client, *flags, engine="vllm", model=start, slots=8, environment=environment)
    # The official release captures experts only with a prefix cache.
    experts = family in ROUTED and (family, build) not in WITHOUT_PREFIX_CACHE
    await assert_checks_pass(client, model, start, tmp_path, experts=experts, adapter=adapter, dtype=dtype)
    if family in ("qwen3.5", "gemma3"):
        await assert_a_text_model_alone_updates(client, family, tmp_path, TOLERANCE if dtype == "float32" else 0.1)
    assert "restarting" not in worker.log and "must name their tensors" not in worker.log


async def assert_a_text_model_alone_updates(client, family, folder, tolerance):
    for seed in (1, 2):
        whole = make_family(family, seed)
        text = transformers.AutoModelForCausalLM.from_config(whole.config.get_text_config()).eval()
        text.model.load_state_dict(whole.get_decoder().state_dict())
        if seed == 1:
            await client.publish_model(text, folder, version=100)
        else:
            await client.send_weights(101, text, host="127.0.0.1")
        (result,) = await client.generate(PROMPTS[:1], Sampling(max_tokens=8), timeout=120)
        (rollout,) = result.rollouts
        assert measure(text, result, rollout, *rollout.versions).logprobs.max() < tolerance


@pytest.mark.parametrize("release", ["0.31.0", "0.32.0", "0.33.0", "0.34.0", "0.35.0"])
async def test_a_moe_is_right_on_the_releases_in_between(client, fleet, tmp_path, release):
    model, environment = make_family("qwen3-moe", 0), environment_of(release)
    start = save_as_on_the_hub("qwen3-moe", model, tmp_path / "start")
    await fleet.spawn(client, *ENGINE_FLAGS, engine="vllm", model=start, slots=8, environment=environment)
    await assert_checks_pass(client, model, start, tmp_path, experts=True, adapter=False)
    (result,) = await client.generate([[1]], Sampling(max_tokens=1), timeout=120)
    assert result.fingerprint.startswith(f"vllm-{release}-")


async def test_a_moe_with_lora_support_does_not_join_on_a_cpu(client, fleet, tmp_path):
    start = save_as_on_the_hub("qwen3-moe", make_family("qwen3-moe", 0), tmp_path / "start")
    command = worker_command(fleet.url, fleet.queue, *ENGINE_FLAGS, "--enable-lora", model=start)
    worker = fleet.run(command, environment_of("rebuild"))
    assert await worker.exit_status(280) != 0
    # vLLM may still warn of its own shutdown afterwards.
    last_words = [line for line in worker.log.splitlines() if "[shutdown]" not in line][-1]
    assert "--enable-lora" in last_words and (await client.status()).model is None


@pytest.mark.parametrize("build", ["rebuild", "official"])
async def test_a_chat_with_an_image_keeps_its_fields_and_is_refused_by_an_adapter_of_the_encoder(
    client, fleet, tmp_path, build
):
    from PIL import Image

    model = make_family("qwen2.5-vl", 0)
    start = save_as_on_the_hub("qwen2.5-vl", model, tmp_path / "start")
    (start / "chat_template.jinja").write_text(
        "{% for message in messages %}{{ message.mood }}{% for part in message.content %}"
        "{{ part.text or '<|vision_start|><|image_pad|><|vision_end|>' }}{% endfor %}{% endfor %}"
    )
    flags = (*ENGINE_FLAGS, "--max-model-len", "1024", "--limit-mm-per-prompt.video", "0", "--enable-lora")
    await fleet.spawn(
        client, *flags, engine="vllm", model=start, slots=8, checkpoint_interval=0.1, environment=environment_of(build)
    )
    Image.new("RGB", (84, 84), "red").save(tmp_path / "image.png")
    url = "data:image/png;base64," + base64.b64encode((tmp_path / "image.png").read_bytes()).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Hi"}]
    chat, sampling = [{"role": "user", "content": parts, "mood": "calm"}], Sampling(max_tokens=4)
    (result,) = await client.generate([chat], sampling, timeout=120)
    expected = "calm<|vision_start|>" + "<|image_pad|>" * 9 + "<|vision_end|>Hi"
    assert transformers.AutoTokenizer.from_pretrained(start).decode(result.prompt_ids) == expected

    tuned = adapted(model, 1, target_modules=["q_proj", "qkv"])
    await client.publish_model(tuned, tmp_path, adapter="both")
    text, image = await client.generate([PROMPTS[0], chat], sampling, adapter="both", timeout=120)
    assert_matches(text, {0: tuned})
    assert "--enable-tower-connector-lora" in image.error.message

    # After an update that keeps the cache, a new request must not meet the old weights' encoding of its image.
    async def logprobs():
        (answer,) = await client.generate([chat], Sampling(max_tokens=4, seed=1), timeout=120)
        return answer.rollouts[0].logprobs

    running = await client.submit(
        Job(prompt=chat, sampling=Sampling(max_tokens=100 if build == "official" else 900, ignore_eos=True))
    )
    await freeze_after_progress(client, running.ids)
    await client.publish_model(make_family("qwen2.5-vl", 1), tmp_path, mode="interrupt", keep_cache=True)
    await client.resume()
    after_the_update = await logprobs()
    assert [span.stale_cache for span in (await running.results(280))[0].rollouts[0].versions] == [False, True]
    await client.reset_prefix_cache()
    assert await logprobs() == pytest.approx(after_the_update, abs=TOLERANCE)
