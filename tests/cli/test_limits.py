"""Input past a stated limit is refused under a cap on memory and time, and input within it is not."""

import asyncio
import gzip
import json
import os
import resource
import subprocess
import sys

import httpx
import pyarrow
import pyarrow.parquet
import pytest

from rollq_schemas.limits import check_json
from tests.support.gateway import gateway
from tests.support.waiting import until_status

pytestmark = pytest.mark.slow

MIB = 1024 * 1024
CAPS = {resource.RLIMIT_DATA: 1500 * MIB, resource.RLIMIT_CPU: 20}


def capped(rollq, *arguments, caps=CAPS):
    def limit():
        for kind, most in caps.items():
            resource.setrlimit(kind, (most, most))

    environment = os.environ | rollq.environment | {"OPENBLAS_NUM_THREADS": "1", "COLUMNS": "400"}
    command = [sys.executable, "-m", "rollq", *map(str, arguments)]
    done = subprocess.run(command, cwd=rollq.folder, env=environment, preexec_fn=limit, capture_output=True, text=True)
    assert "Traceback" not in done.stderr and done.returncode >= 0, done.stderr[-2000:]
    return done


def packed(path, head, filler, megabytes, tail=b""):
    """A gzip file may have many members, so one that is repeated makes a huge file at once."""
    member = gzip.compress(filler * (MIB // len(filler)))
    path.write_bytes(gzip.compress(head) + member * megabytes + gzip.compress(tail))
    return path.name


@pytest.mark.parametrize(
    ("name", "head", "filler", "megabytes", "tail", "words"),
    [
        ("a.jsonl.gz", b'{"prompt": "', b"a", 1000, b'"}\n', "unpacks to more than the limit"),
        ("a.txt.gz", b"", b"\n", 100_000 // 50, b"", "unpacks to more than the limit"),
        ("a.jsonl.gz", b'{"prompt": "', b"a", 200, b'"}\n', "line 1 is over the limit"),
        ("a.json.gz", b'[\n{"prompt": "', b"a", 200, b'"}]', "item 1 (line 1) is over the limit"),
        ("a.txt.gz", b"hello\n", b"a", 200, b"", "line 2 is over the limit"),
        ("a.csv.gz", b"id,prompt\n1,", b"a", 200, b"", "line 2 is over the limit"),
        ("a.csv.gz", b"id,prompt\n1,", b",", 60, b"", "over 4,000,000 delimiters"),
        ("a.csv.gz", b"id,prompt\n", b'a","b\n', 1, b"", "a quote on line 2 is not closed"),
        ("a.jsonl.gz", b'{"prompt": [', b"[],", 60, b"[]]}\n", "over 500,000 lists"),
        ("a.json.gz", b'[\n{"prompt": [', b"[],", 60, b"[]]}]", "over 500,000 lists"),
        ("a.jsonl.gz", b'{"prompt": [', b"0,", 60, b"0]}\n", "over 4,000,000 values"),
        ("a.jsonl.gz", b'{"prompt": ', b"[", 60, b"\n", "nests deeper than 64"),
    ],
    ids=range(12),
)
@pytest.mark.extra_models
async def test_a_file_past_a_limit_is_refused(rollq, tmp_path, name, head, filler, megabytes, tail, words):
    done = capped(rollq, "submit", packed(tmp_path / name, head, filler, megabytes, tail))
    assert done.returncode == 2 and words in done.stderr and name in done.stderr


async def test_an_unclosed_quote_is_placed_within_little_memory(rollq, client, tmp_path):
    name = packed(tmp_path / "a.csv.gz", b'prompt\n"open\n', b"\n", 3, b"last\n")
    done = capped(rollq, "submit", name, caps=CAPS | {resource.RLIMIT_DATA: 300 * MIB})
    assert done.returncode == 2 and "a quote on line 2 is not closed" in done.stderr
    assert (await client.status()).queued == 0


@pytest.mark.extra_models
async def test_a_parquet_file_that_repeats_one_huge_value_is_refused(rollq, tmp_path):
    column = pyarrow.DictionaryArray.from_arrays([0] * 256, ["a" * (100 * MIB)])
    table = pyarrow.table({"prompt": column})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", compression="zstd", store_schema=False)
    done = capped(rollq, "submit", "a.parquet", caps=CAPS | {resource.RLIMIT_DATA: 3000 * MIB})
    assert done.returncode == 2 and "limit of 64 MiB" in done.stderr


async def test_the_longest_prompts_are_within_the_limits(rollq, client, tmp_path):
    rows = [{"prompt_token_ids": [151_000] * 2_000_000}, {"prompt": '[{"a\\": [],' * 600_000}]
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode(), 1))
    assert capped(rollq, "submit", "a.jsonl.gz").returncode == 0
    assert (await client.status()).queued == 2


def test_brackets_and_escaped_quotes_in_a_string_are_text_wherever_a_piece_ends():
    for padding in range(8):
        check_json(json.dumps(["a" * padding + '\\"[[{,\\\\' * 400_000, [[1]]]).encode())


async def test_an_output_that_cannot_grow_is_named(rollq, fleet):
    await fleet.start()
    arguments = ("run", rollq.prompts(200), "-o", "out.jsonl", "--max-tokens", 200)
    done = await asyncio.to_thread(capped, rollq, *arguments, caps={resource.RLIMIT_FSIZE: 100_000})
    assert done.returncode == 2 and "cannot write out.jsonl (File too large)" in done.stderr
    await rollq(*arguments)
    assert len(rollq.rows()) == 200


async def test_the_gateway_refuses_a_body_past_a_limit_and_serves_on(client, fleet):
    form = b"--b\r\nContent-Disposition: form-data; name=a\r\n\r\n\r\n" * 100_000 + b"--b--"
    bodies = [
        (b'{"prompt": [' + b"[]," * 5_000_000 + b"[]]}", "application/json", "500,000 lists"),
        (b'{"prompt": [' + b'"",' * 5_000_000 + b'""]}', "application/json", "500,000 lists"),
        (b'{"prompt": [' + b"0," * 7_000_000 + b"0]}", "application/json", "4,000,000 values"),
        (b'{"prompt": ' + b"[" * 15_000_000, "application/json", "nests deeper"),
        (b'{"prompt": ' + b"[" * 64 + b"]" * 64 + b"}", "application/json", "nests deeper"),
        (b" " * (65 * MIB), "application/json", "64 MiB"),
        (form, "multipart/form-data; boundary=b", "1,000 parts"),
    ]
    async with gateway(fleet) as api, httpx.AsyncClient(base_url=str(api.base_url), timeout=60) as http:
        for kind, most in CAPS.items():
            resource.prlimit(fleet.processes[0].process.pid, kind, (most, most))
        for body, content_type, words in bodies:
            answer = await http.post("completions", content=body, headers={"content-type": content_type})
            assert answer.status_code == 413 and words in answer.json()["error"]["message"]
        within = asyncio.create_task(http.post("completions", json={"prompt": [151_000] * 2_000_000}))
        await until_status(client, lambda status: status.queued)
        await client.cancel([job.id for job in await client.jobs()])
        assert (await within).status_code == 499
