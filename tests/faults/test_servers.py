"""The kinds of Redis that people run."""

import contextlib
import logging
import subprocess
import sys

import arq
import pytest
import redis.asyncio

from rollq import Client, Job, RedisUnavailable, Sampling
from rollq_schemas.queue.arq import arq_connection, settings_for_checking
from tests.support.audit import CHECKPOINT, audit
from tests.support.servers import RedisServer, free_port
from tests.support.tools import TOOLS, require
from tests.support.waiting import until, until_job
from tests.support.workers import BIN, Fleet, worker_command

pytestmark = pytest.mark.slow

ROLLQ = (sys.executable, "-m", "rollq")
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


def tls_options(folder, name):
    """A server's options and its port, for a certificate with this name, and the query that trusts it."""
    key, certificate, port = folder / f"{name}.key", folder / f"{name}.pem", free_port()
    kind = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes")
    names = ("-subj", "/CN=rollq", "-addext", f"subjectAltName={name}")
    request = ["openssl", "req", "-x509", *kind, "-keyout", key, "-out", certificate, *names]
    subprocess.run(request, check=True, capture_output=True)
    options = ("--tls-port", port, "--tls-cert-file", certificate, "--tls-key-file", key, "--tls-auth-clients", "no")
    return options, port, f"?ssl_ca_certs={certificate}"


async def test_tls(tmp_path):
    options, port, trust = tls_options(tmp_path, "IP:127.0.0.1")
    with RedisServer(tmp_path, *PERSISTENT, *options):
        await round_trip(f"rediss://127.0.0.1:{port}{trust}", tmp_path)
        with pytest.raises(RedisUnavailable, match="certificate"):
            await Client(f"rediss://127.0.0.1:{port}").status()


@pytest.mark.parametrize("behind_a_sentinel", [False, True])
async def test_a_certificate_for_another_host_is_refused(tmp_path, behind_a_sentinel):
    options, port, trust = tls_options(tmp_path, "DNS:elsewhere.invalid")
    url = f"rediss://127.0.0.1:{port}{trust}"
    with RedisServer(tmp_path / "redis", *options), contextlib.ExitStack() as stack:
        if behind_a_sentinel:
            own, sentinel_port, _ = tls_options(tmp_path, "IP:127.0.0.1")
            (both := tmp_path / "both").write_text("".join(file.read_text() for file in tmp_path.glob("*.pem")))
            (config := tmp_path / "sentinel.conf").write_text(f"sentinel monitor main 127.0.0.1 {port} 1\n")
            stack.enter_context(RedisServer(tmp_path / "sentinel", "--sentinel", *own, config=config))
            url = f"rediss+sentinel://127.0.0.1:{sentinel_port}/main?ssl_ca_certs={both}"
        with pytest.raises(RedisUnavailable, match="certificate is not valid for"):
            await Client(url).status()
        with pytest.raises(redis.ConnectionError, match="certificate is not valid for"):
            await redis.asyncio.Redis(
                connection_pool=arq_connection(url, "q", "w")["redis_pool"].connection_pool
            ).ping()
        for opt_out in ("&ssl_check_hostname=false", "&ssl_cert_reqs=none"):
            async with Client(url + opt_out) as client:
                assert (await client.status()).queued == 0
            pool = await arq.create_pool(await settings_for_checking(url + opt_out, "q"))
            await pool.aclose()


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
    ("options", "remedy"),
    [
        (("--maxmemory-policy", "volatile-lru"), "CONFIG SET maxmemory-policy noeviction"),
        (("--appendonly", "no", "--save", "60 1"), "CONFIG SET appendonly yes"),
    ],
)
async def test_a_redis_that_can_lose_the_queue_is_refused_unless_the_url_opts_out(tmp_path, caplog, options, remedy):
    with RedisServer(tmp_path, *options) as server:
        client = Client(server.url, "q")
        with pytest.raises(RedisUnavailable, match=rf"{remedy}.*\?durable=false"):
            await client.submit(Job(prompt=[1]))
        async with Fleet(server.url, "q", tmp_path) as fleet:
            programs = [["worker", "--engine", "sim"], ["gateway", "--port", "0"]]
            for program in [fleet.run([*ROLLQ, *words], {"ROLLQ_REDIS": server.url}) for words in programs]:
                assert await program.exit_status() != 0 and remedy in program.log and "?durable=false" in program.log
        assert not server.keys("q")

        await round_trip(server.url + "?durable=false", tmp_path)
        server.admin.execute_command(*remedy.split())
        assert (await client.status()).done == 2 and not caplog.records
        await client.close()


async def test_a_replica_will_do_and_a_queue_under_way_bears_its_absence(tmp_path):
    with RedisServer(tmp_path / "master", "--appendonly", "no", "--repl-diskless-sync-delay", 0) as master:
        with RedisServer(tmp_path / "replica", "--appendonly", "no", "--replicaof", "127.0.0.1", master.port):
            await until(lambda: master.admin.info()["connected_slaves"])
            async with Client(master.url, "q") as client:
                await client.update_weights(1, CHECKPOINT, wait=False)
        await until(lambda: not master.admin.info()["connected_slaves"])
        async with Client(master.url, "q") as client, Fleet(master.url, "q", tmp_path) as fleet:
            await fleet.start()
            assert (await client.generate([[1]], Sampling(max_tokens=1), timeout=30))[0].status == "done"
        with pytest.raises(RedisUnavailable, match="no append-only file and no replica"):
            await Client(master.url, "a-new-queue").status()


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


async def test_a_workers_status_says_whether_another_start_can_help(tmp_path):
    """The Slurm job ends for good at status 2, and must not because Redis was restarting."""
    url = f"redis://127.0.0.1:{free_port()}"
    async with Fleet(url, "q", tmp_path) as fleet:
        early, wrong = (fleet.run(worker_command(url, "q", engine="sim", lease=lease)) for lease in (10, "soon"))
        assert await early.exit_status() == 1 and "start it or correct the URL" in early.log
        assert await wrong.exit_status() == 2 and "lease" in wrong.log
