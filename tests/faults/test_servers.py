"""The kinds of Redis that people run."""

import logging
import subprocess

import pytest
import redis

from rollq import Client, Job, RedisUnavailable, Sampling
from tests.support.audit import CHECKPOINT, audit
from tests.support.servers import RedisServer, free_port
from tests.support.tools import TOOLS, require
from tests.support.waiting import until, until_job
from tests.support.workers import BIN, Fleet

PERSISTENT = ("--save", "", "--appendonly", "yes")


async def round_trip(url, folder):
    """Through a worker process, so that arq's own connection and `arq --check` are tried too."""
    async with Client(url, "q") as client, Fleet(url, "q", folder) as fleet:
        worker = await fleet.spawn(client, sim_experts="4x2x8")
        await client.update_weights(1, CHECKPOINT)
        for result in await client.generate([[1], range(20_000)], Sampling(max_tokens=5, seed=1), timeout=30):
            audit(result, seed=1, experts=8)
        assert await client.ack("g", (await anext(client.consume("g"))).id) == 1
        variables = {"ROLLQ_REDIS": url, "ROLLQ_QUEUE": "q", "ROLLQ_NAME": "process0"}
        check = fleet.run([BIN / "arq", "rollq_worker.WorkerSettings", "--check"], variables)
        assert await check.exit_status() == 0, check.log
    return worker.log + check.log


@pytest.mark.parametrize(
    ("program", "version"),
    [("redis7/bin/redis-server", "7."), ("redis8/bin/redis-server", "8."), ("valkey/bin/valkey-server", "")],
)
async def test_redis_7_redis_8_and_valkey(tmp_path, program, version):
    with RedisServer(tmp_path, *PERSISTENT, program=require(TOOLS / program)) as server:
        info = server.admin.info()
        assert info["redis_version"].startswith(version) if version else "valkey_version" in info
        await round_trip(server.url, tmp_path)


async def test_a_unix_socket(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unix")
    with RedisServer(folder, *PERSISTENT, "--unixsocket", folder / "r.sock"):
        await round_trip(f"unix://{folder}/r.sock", folder)


async def test_tls(tmp_path):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "cert.pem", free_port()
    names = ("-subj", "/CN=localhost", "-addext", "subjectAltName=IP:127.0.0.1")
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", certificate, *names]
    subprocess.run(request, check=True, capture_output=True)
    tls = ("--tls-port", port, "--tls-cert-file", certificate, "--tls-key-file", key, "--tls-auth-clients", "no")
    with RedisServer(tmp_path, *PERSISTENT, *tls):
        await round_trip(f"rediss://127.0.0.1:{port}?ssl_ca_certs={certificate}", tmp_path)
        with pytest.raises(RedisUnavailable, match="certificate"):
            await Client(f"rediss://127.0.0.1:{port}").status()


async def test_an_acl_user_confined_to_one_queue(tmp_path, caplog):
    caplog.set_level(logging.INFO, "rollq")
    with RedisServer(tmp_path, *PERSISTENT) as server:
        rules = ("on", ">p@ss word", "~rollq:{q}:*", "~arq:*", "+@all", "-@dangerous")
        server.admin.execute_command("ACL", "SETUSER", "fleet", *rules)
        url = server.url.replace("//", "//fleet:p%40ss%20word@")
        assert "ss%20word" not in await round_trip(url, tmp_path) + caplog.text
        assert "eviction policy is unknown" in caplog.text
        for refused in (Client(url, "another"), Client(url.replace("word", "wrong"), "q")):
            with pytest.raises(RedisUnavailable, match="refuses this user"):
                await refused.status()


@pytest.mark.parametrize(
    ("options", "warnings"),
    [
        (PERSISTENT, []),
        ((*PERSISTENT, "--maxmemory-policy", "volatile-lru"), ["may evict"]),
        ((), ["no append-only file"]),
    ],
)
async def test_risky_settings_are_warned_of(tmp_path, caplog, options, warnings):
    with RedisServer(tmp_path, *options) as server:
        async with Client(server.url):
            assert len(caplog.records) == len(warnings) and all(words in caplog.text for words in warnings)


async def test_a_sentinel_failover(tmp_path):
    with (
        RedisServer(tmp_path / "master", *PERSISTENT, "--repl-diskless-sync-delay", 0) as master,
        RedisServer(tmp_path / "replica", *PERSISTENT, "--replicaof", "127.0.0.1", master.port) as replica,
    ):
        await until(lambda: replica.admin.info()["master_link_status"] == "up")
        config = tmp_path / "sentinel.conf"
        config.write_text(
            f"sentinel monitor main 127.0.0.1 {master.port} 1\nsentinel down-after-milliseconds main 1000\n"
        )
        with RedisServer(tmp_path / "sentinel", "--sentinel", config=config) as sentinel:
            watcher = redis.Redis("127.0.0.1", sentinel.port, decode_responses=True)
            await until(lambda: any(r["master-link-status"] == "ok" for r in watcher.sentinel_slaves("main")))
            url = f"redis+sentinel://127.0.0.1:{sentinel.port}/main"
            async with Client(url, "q") as client, Fleet(url, "q", tmp_path) as fleet:
                worker = await fleet.spawn(client, sim_step_ms=5, sim_experts="4x2x8")
                batch = await client.submit(Job(id="a", prompt=[1], sampling=Sampling(max_tokens=600, seed=1)))
                await until_job(client, "a", lambda job: job.state == "running")
                await until(lambda: replica.admin.hget("rollq:{q}:job:a", "state") == "running")
                master.kill()
                (result,) = await batch.results(60)
                assert (result.worker, result.attempts, replica.admin.info()["role"]) == (worker.id, 1, "master")
                audit(result, seed=1)
            await round_trip(url, tmp_path / "sentinel")
