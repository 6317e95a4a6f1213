"""A data set's prompts reach vLLM as `apply_chat_template` renders its plain rows."""

import asyncio
import json

import pytest

import rollq
from tests.support.data_sets import FORMS, ROWS, in_form
from tests.support.models import make_tokenizer

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is 6 + 7?"}]
ANSWER = {"role": "assistant", "content": "13"}


async def run(rig, prompts, folder, **options):
    where = {"redis": rig.fleet.url, "queue": rig.fleet.queue, "prompt_text": True}
    summary = await asyncio.to_thread(
        rollq.run, prompts, folder / "out.jsonl", rollq.Sampling(max_tokens=1), **where, **options
    )
    assert summary.is_clean
    return sorted(map(json.loads, (folder / "out.jsonl").read_text().splitlines()), key=lambda row: row["id"])


def assert_rendered(row, chat, **options):
    tokenizer, options = make_tokenizer(), options | {"add_generation_prompt": True, "return_dict": False}
    assert row["prompt_text"] == tokenizer.apply_chat_template(chat, tokenize=False, **options)
    assert row["prompt_ids"] == tokenizer.apply_chat_template(chat, **options)


@pytest.mark.parametrize("form", FORMS)
async def test_chats_with_tools(dense, form, tmp_path):
    for written, row in zip(await run(dense, in_form(form, ROWS, tmp_path), tmp_path), ROWS, strict=True):
        assert_rendered(written, row["messages"], tools=row.get("tools"), show_all=True)


@pytest.mark.parametrize("drop_answer", [False, True])
async def test_sharegpt(dense, drop_answer, tmp_path):
    turns = [
        {"from": who, "value": m["content"]} for who, m in zip(("system", "human", "gpt"), [*CHAT, ANSWER], strict=True)
    ]
    (row,) = await run(
        dense, in_form("plain.jsonl", [{"conversations": turns}], tmp_path), tmp_path, drop_answer=drop_answer
    )
    assert_rendered(row, CHAT if drop_answer else [*CHAT, ANSWER])


async def test_a_rows_own_columns_shape_its_rollouts(dense, tmp_path):
    row = {"prompt": CHAT[1]["content"], "system": CHAT[0]["content"], "n": 2, "max_tokens": 3, "ignore_eos": True}
    (written,) = await run(dense, in_form("pandas.csv", [row], tmp_path), tmp_path, chat=True)
    assert_rendered(written, CHAT)
    assert [len(rollout["token_ids"]) for rollout in written["rollouts"]] == [3, 3]


async def test_a_large_column(dense, tmp_path):
    rest = {"data_source": "code", "reward_model": {"style": "rule", "ground_truth": "1 2 3\n" * 25_000}}
    (row,) = await run(dense, in_form("pyarrow.parquet", [{"prompt": CHAT} | rest], tmp_path), tmp_path)
    assert_rendered(row, CHAT)
    assert row["meta"] == rest
