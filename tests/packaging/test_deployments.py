"""The files for Kubernetes and Compose fit their schemas, and ask of rollq only what it has."""

import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import httpx
import kubernetes_validate
import pytest
import typer
import yaml

from rollq.cli.app import app
from rollq_worker.settings import Settings, load_settings
from tests.support.servers import free_port
from tests.support.tools import TOOLS, require
from tests.support.waiting import until

ROOT = Path(__file__).parents[2]
MANIFESTS = (ROOT / "deploy" / "kubernetes.yaml").read_text()
DOCKERFILE = (ROOT / "Dockerfile").read_text()
ENTRYPOINT = json.loads(re.search(r"^ENTRYPOINT (.*)", DOCKERFILE, re.M)[1])
OLDEST, NEWEST = "1.30", "1.37"


def validate(text, version):
    for manifest in yaml.safe_load_all(text):
        kubernetes_validate.validate(manifest, version, strict=True)


def spec(kind, name):
    manifests = {(one["kind"], one["metadata"]["name"]): one for one in yaml.safe_load_all(MANIFESTS)}
    return manifests[kind, f"rollq-{name}"]["spec"]


def pod(name):
    """Its spec, and its one container."""
    found = spec("Deployment", name)["template"]["spec"]
    return found, *found["containers"]


def parse(command, variables=()):
    """The settings that rollq's own parsers make of a command. Each ROLLQ_* variable must be one of them."""
    assert command[0] == "rollq"
    if command[1] == "worker":
        known = {f"ROLLQ_{name.upper()}" for name in Settings.__struct_fields__}
        settings = load_settings(command[2:], {})
    else:
        parser = typer.main.get_command(app).commands[command[1]]
        known = {"ROLLQ_REDIS", *(option.envvar for option in parser.params)}
        settings = parser.make_context(command[1], command[2:]).params
    assert {name for name in variables if name.startswith("ROLLQ_")} <= known
    return settings


def command_of(container):
    return container.get("command", ENTRYPOINT) + container["args"]


def settings_of(container):
    return parse(command_of(container), [variable["name"] for variable in container["env"]])


@pytest.fixture(scope="module")
def services():
    command = [require(TOOLS / "compose/bin/docker-compose"), "--profile", "*", "config", "--format", "json"]
    variables = os.environ | {"REDIS_PASSWORD": "secret", "ROLLQ_API_KEY": "key"}
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=variables))["services"]


@pytest.mark.parametrize("version", [OLDEST, NEWEST])
def test_the_manifests_fit_kubernetes_schemas(version):
    validate(MANIFESTS, version)


@pytest.mark.parametrize("right, wrong", [("livenessProbe", "livenesProbe"), ("maxReplicas: 8", "maxReplicas: many")])
def test_the_schemas_refuse_a_wrong_field(right, wrong):
    with pytest.raises(kubernetes_validate.ValidationError, match=wrong.split()[-1]):
        validate(MANIFESTS.replace(right, wrong), NEWEST)


@pytest.mark.parametrize("name", ["worker", "gateway"])
def test_the_parsers_refuse_a_wrong_flag_or_variable(name):
    with pytest.raises(Exception, match="--no-such-flag"):
        parse(["rollq", name, "--no-such-flag"])
    with pytest.raises(AssertionError):
        parse(["rollq", name], ["ROLLQ_NO_SUCH_SETTING"])


def test_the_worker_pod_has_the_volumes_the_port_and_the_time_that_its_flags_need():
    worker, container = pod("worker")
    settings, mounts = settings_of(container), container["volumeMounts"]
    assert {mount["name"] for mount in mounts} == {volume["name"] for volume in worker["volumes"]}
    assert settings.weights_dir in [mount["mountPath"] for mount in mounts]
    assert settings.metrics == f"0.0.0.0:{container['ports'][0]['containerPort']}"
    assert worker["terminationGracePeriodSeconds"] >= settings.grace + 20


def test_the_gateway_pod_gets_the_services_traffic_and_time_to_finish_it():
    gateway, container = pod("gateway")
    settings, (port,), service = settings_of(container), container["ports"], spec("Service", "gateway")
    assert (settings["port"], service["ports"][0]["targetPort"]) == (port["containerPort"], port["name"])
    labels = spec("Deployment", "gateway")["template"]["metadata"]["labels"]
    assert service["selector"] == spec("PodDisruptionBudget", "gateway")["selector"]["matchLabels"] == labels
    sleep = int(container["lifecycle"]["preStop"]["exec"]["command"][-1])
    assert gateway["terminationGracePeriodSeconds"] > sleep + settings["timeout"]


def test_compose_gives_rollq_only_settings_that_it_has_and_keeps_the_gateway_private(services):
    for name in ("worker", "worker-cpu"):
        parse(ENTRYPOINT + (services[name].get("command") or []), services[name]["environment"])
    gateway = services["gateway"]
    settings = parse(gateway["entrypoint"] + gateway["command"], gateway["environment"])
    assert [(port["host_ip"], port["target"]) for port in gateway["ports"]] == [("127.0.0.1", settings["port"])]
    shared = {name: value for name, value in gateway["environment"].items() if name != "ROLLQ_API_KEY"}
    assert gateway["environment"]["ROLLQ_API_KEY"] == "key"
    assert shared.items() <= services["worker"]["environment"].items()
    # Compose's check asks for the page that the test below asks a real gateway for.
    ready = pod("gateway")[1]["readinessProbe"]["httpGet"]["path"]
    assert f"'http://127.0.0.1:{settings['port']}{ready}'" in gateway["healthcheck"]["test"][-1]


def test_the_image_has_the_extras_of_both_commands():
    extras = set(re.search(r"/opt/rollq\[(.*)\]", DOCKERFILE)[1].split(","))
    known = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert {"worker", "gateway"} <= extras <= set(known)


def test_the_slurm_jobs_example_has_only_flags_that_a_worker_has():
    text = (ROOT / "deploy" / "slurm" / "workers.sbatch").read_text()
    parse(["rollq", "worker", *shlex.split(re.search(r"--model .*", text)[0])], re.findall(r"ROLLQ_\w+", text))


@pytest.fixture(params=["worker", "gateway"])
async def running(request, server, queue, tmp_path):
    """A pod's container, and a client of its command. That runs on loopback, and a worker on the simulated engine."""
    (_, container), port = pod(request.param), free_port()
    here = {
        "worker": ["--engine", "sim", "--model", "", "--weights-dir", tmp_path, "--metrics", str(port)],
        "gateway": ["--host", "127.0.0.1", "--port", str(port)],
    }
    variables = os.environ | {"ROLLQ_REDIS": server.url, "ROLLQ_QUEUE": queue, "ROLLQ_API_KEY": "key"}
    process = subprocess.Popen([sys.executable, "-m", *command_of(container), *here[request.param]], env=variables)

    async def is_listening():
        assert process.poll() is None
        try:
            return await http.get("/")
        except httpx.TransportError:
            return None

    try:
        async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=30) as http:
            await until(is_listening, 60)
            yield container, http
    finally:
        process.terminate()
        process.wait(60)


async def test_every_probe_succeeds_without_a_key(running):
    container, http = running
    for name in ("startupProbe", "livenessProbe", "readinessProbe"):
        probe = container[name]["httpGet"]
        assert probe["port"] == container["ports"][0]["name"]

        async def answer(path=probe["path"]):
            status = (await http.get(path)).status_code
            return status != 503 and status

        assert await until(answer) == 200, probe


async def test_the_autoscalers_metric_is_exported(running):
    _, http = running
    metric = spec("HorizontalPodAutoscaler", "worker")["metrics"][0]["external"]["metric"]
    (label,) = metric["selector"]["matchLabels"]
    page = await http.get("/metrics", headers={"Authorization": "Bearer key"})
    assert f"\n{metric['name']}{{{label}=" in page.text
