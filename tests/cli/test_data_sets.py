"""The same rows make the same jobs, whichever library has saved them or holds them."""

import copy
import datetime
import json

import datasets
import pandas
import pyarrow
import pyarrow.parquet
import pytest

import rollq
from rollq import Job, Sampling
from rollq.bulk import FileError
from rollq.bulk.prompts import make_job
from rollq.bulk.reading import read_records
from rollq.bulk.records import ReadOptions
from rollq_schemas.codec.jobs import encode_job
from rollq_schemas.jobs import StructuredOutputs
from tests.support.data_sets import FORMS, ROWS, in_form

SYSTEM, QUESTION = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "2 + 2?"}
ANSWER = {"role": "assistant", "content": "4"}
SHARED = Sampling(max_tokens=9, top_k=5)


def jobs_of(prompts, prompt_field=None, output=None, **given):
    template, options = Job(prompt="-", sampling=SHARED), ReadOptions(prompt_field, **given)
    records = enumerate(read_records(prompts, options, output), 1)
    return [encode_job(make_job(record, position, template, options)).job for position, record in records]


def as_text(chat, tools):
    """Unlike `==`, this tells 2 from 2.0 and sees the order of arguments, as a chat template does."""
    return json.dumps([[sorted(message.items()) for message in chat], tools])


@pytest.mark.parametrize("form", FORMS)
def test_chats_and_tools_are_the_same_in_every_form(form, tmp_path):
    before = copy.deepcopy(ROWS)
    jobs = jobs_of(in_form(form, ROWS, tmp_path))
    assert [as_text(job.prompt, job.tools) for job in jobs] == [as_text(r["messages"], r.get("tools")) for r in ROWS]
    assert [(job.id, job.meta, job.chat_template_kwargs) for job in jobs] == [
        (row["id"], {"gold": row["gold"]}, {"show_all": True}) for row in ROWS
    ]
    assert before == ROWS


@pytest.mark.parametrize("form", ["plain.jsonl", "datasets.parquet", "json-text.parquet", "list", "Dataset"])
def test_a_null_that_is_meant_stays_where_the_form_can_tell(form, tmp_path):
    rows = copy.deepcopy(ROWS)
    rows[0]["tools"][0]["function"]["parameters"]["properties"]["city"]["default"] = None
    rows[0]["messages"][1]["tool_calls"][0]["function"]["arguments"]["city"] = None
    job = jobs_of(in_form(form, rows, tmp_path))[0]
    assert (job.prompt, job.tools) == (rows[0]["messages"], rows[0]["tools"])


@pytest.mark.parametrize("form", ["pyarrow.parquet", "polars.jsonl", "datasets.parquet", "to_pylist"])
def test_parts_with_images_are_not_padded(form, tmp_path):
    parts = [{"type": "image_url", "image_url": {"url": "data:,"}}, {"type": "text", "text": "What is it?"}]
    chat = [{"role": "user", "content": parts}]
    assert jobs_of(in_form(form, [{"messages": chat}], tmp_path))[0].prompt == chat


@pytest.mark.parametrize("form", ["pandas from Arrow", "to_pylist", "polars.jsonl"])
def test_padding_is_found_in_a_single_turn_and_in_settings(form, tmp_path):
    schemas = [{"properties": {"a": {"description": "x"}}, "required": ["a"]}, {"properties": {"a": {"type": "null"}}}]
    rows = [
        {"messages": [QUESTION], "tools": [{"name": "f", "parameters": schema}], "chat_template_kwargs": {name: False}}
        | {"sampling": {"logit_bias": {token: 1.0}}}
        for schema, name, token in zip(schemas, "ab", "12", strict=True)
    ]
    for job, row, token in zip(jobs_of(in_form(form, rows, tmp_path)), rows, (1, 2), strict=True):
        assert (job.tools, job.chat_template_kwargs) == (row["tools"], row["chat_template_kwargs"])
        assert job.sampling.logit_bias == {token: 1.0}


@pytest.mark.parametrize(
    ("who", "what"), [("from", "text"), ("from", "content"), ("role", "value"), ("role", "content")]
)
def test_sharegpts_dialects_keep_their_question_and_lose_their_answer(who, what):
    turns = [{who: "human", what: QUESTION["content"]}, {who: "gpt", what: "4"}]
    for prompt in (turns, json.dumps(turns)):
        assert jobs_of([{"prompt": prompt}], drop_answer=True)[0].prompt == [QUESTION]


def test_a_value_that_cannot_be_kept_costs_its_row_and_names_its_column(tmp_path, caplog):
    days = pyarrow.array([2**31 - 1, 0], pyarrow.date32())
    bad, good = read_records(pyarrow.table({"prompt": ["a", "b"], "day": days}), ReadOptions())
    assert "cannot be read" in bad.problem and good.fields["prompt"] == "b"
    with pytest.raises(FileError, match="no usable row"):
        rollq.run([{"prompt": "a", "band": pandas.Interval(0, 1)}], tmp_path / "out.jsonl", engine="sim")
    assert "its column 'band'" in caplog.text


def test_a_folder_gives_each_row_once_and_with_its_partition(tmp_path):
    pandas.DataFrame({"prompt": ["a", "b"], "topic": ["x/y", "z"]}).to_parquet(
        tmp_path / "n=1", partition_cols=["topic"]
    )
    (tmp_path / "n=1" / "zz").symlink_to("topic=z")
    assert [(job.prompt, job.meta) for job in jobs_of(tmp_path / "n=1")] == [
        ("a", {"topic": "x/y"}),
        ("b", {"topic": "z"}),
    ]
    datasets.DatasetDict(train=datasets.Dataset.from_dict({"prompt": ["a"]})).save_to_disk(tmp_path / "saved")
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"prompt": "cached"})
    assert [job.prompt for job in jobs_of(tmp_path / "saved" / "train")] == ["a"]
    with pytest.raises(FileError, match="holds the splits"):
        jobs_of(tmp_path / "saved")


def test_arrows_maps_are_objects_and_its_dates_are_kept():
    options = pyarrow.array([[("effort", "low")]], pyarrow.map_(pyarrow.string(), pyarrow.string()))
    day = datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC)
    days = pyarrow.array([day], pyarrow.timestamp("ns", "UTC"))
    table = pyarrow.table({"prompt": [[QUESTION]], "chat_template_kwargs": options, "day": days})
    for rows in (table, table.to_pandas(maps_as_pydicts="strict")):
        (job,) = jobs_of(rows)
        assert (job.chat_template_kwargs, job.meta) == ({"effort": "low"}, {"day": day})


@pytest.mark.parametrize("form", ["plain.jsonl", "pyarrow.parquet", "pandas.csv"])
def test_sharegpt_becomes_chat_messages(form, tmp_path):
    call = {"name": "add", "arguments": {"a": 2}}
    turns = [("human", "2 + 2?"), ("function_call", json.dumps(call)), ("observation", "4"), ("gpt", "4")]
    row = {"conversations": [{"from": who, "value": text} for who, text in turns], "system": "Be brief."}
    (job,) = jobs_of(in_form(form, [row | {"tools": '[{"name": "add"}]'}], tmp_path))
    called = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]}
    assert job.prompt == [SYSTEM, QUESTION, called, {"role": "tool", "content": "4"}]
    assert (job.tools, job.meta) == ([{"name": "add"}], {"reference_messages": [ANSWER]})


def test_a_reference_answer_moves_to_meta():
    rows = [[QUESTION], [QUESTION, ANSWER, QUESTION, ANSWER], [QUESTION, ANSWER | {"role": "model"}]]
    plain, dropped, geminis = jobs_of(rows)
    assert (plain.prompt, plain.meta, geminis.prompt) == ([QUESTION], None, [QUESTION])
    assert (dropped.prompt, dropped.meta) == ([QUESTION, ANSWER, QUESTION], {"reference_messages": [ANSWER]})
    assert jobs_of(rows, drop_answer=False)[1].prompt == rows[1]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [QUESTION, ANSWER], "chat_template_kwargs": {"continue_final_message": True}},
        {"messages": [QUESTION, ANSWER], "continue_final_message": "TRUE"},
        {"messages": [QUESTION, ANSWER | {"prefix": True}]},
    ],
)
def test_a_row_may_ask_to_continue_its_answer(row):
    (job,) = jobs_of([row])
    assert (job.prompt, job.chat_template_kwargs) == (row["messages"], {"continue_final_message": True})


def test_a_system_message_goes_to_the_rows_that_have_none():
    own = {"role": "system", "content": "Mine."}
    rows = ["2 + 2?", [QUESTION], [own, QUESTION], {"prompt": "2 + 2?", "System": "Mine."}]
    prompts = [job.prompt for job in jobs_of(rows, system="Be brief.")]
    assert prompts == [[SYSTEM, QUESTION]] * 2 + [[own, QUESTION]] * 2
    assert jobs_of([{"prompt": "2 + 2?", "System prompt": "Mine."}], chat=True)[0].prompt == [own, QUESTION]


@pytest.mark.parametrize("form", ["plain.jsonl", "pyarrow.parquet", "pandas.csv", "pandas from Arrow"])
def test_a_rows_own_sampling_settings_win(form, tmp_path):
    rows = [{"prompt": "a", "sampling": {"max_tokens": 3, "n": 2}}, {"prompt": "b", "sampling": {"stop": ["."]}}]
    assert [(job.sampling, job.n) for job in jobs_of(in_form(form, [*rows, {"prompt": "c"}], tmp_path))] == [
        (Sampling(max_tokens=3, top_k=5), 2),
        (Sampling(max_tokens=9, top_k=5, stop=["."]), 1),
        (SHARED, 1),
    ]


@pytest.mark.parametrize("form", ["plain.jsonl", "pyarrow.parquet", "pandas.csv", "pandas from Arrow"])
def test_columns_that_name_a_setting_are_used(form, tmp_path):
    schema = {"type": "array"}
    rows = [
        {"prompt": "a", "Temperature": 0.0, "max_tokens": 3, "n": 2, "stop": ["[END]", "."], "ignore_eos": True},
        {"prompt": "b", "max_new_tokens": 4, "stop_sequences": "\n", "tool_choice": "auto", "guided_regex": "[ab]"},
        {"prompt": "c", "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
        {"prompt": "d", "response_format": {"type": "text"}},
        {"prompt": "e", "generation_config": {"max_new_tokens": 5, "do_sample": True, "num_return_sequences": 3}},
    ]
    jobs = jobs_of(in_form(form, rows, tmp_path))
    assert [(job.sampling, job.n) for job in jobs] == [
        (Sampling(max_tokens=3, top_k=5, temperature=0, stop=["[END]", "."], ignore_eos=True), 2),
        (Sampling(max_tokens=4, top_k=5, stop="\n", structured_outputs=StructuredOutputs(regex="[ab]")), 1),
        (Sampling(max_tokens=9, top_k=5, structured_outputs=StructuredOutputs(json=schema)), 1),
        (SHARED, 1),
        (Sampling(max_tokens=5, top_k=5), 3),
    ]
    assert float(jobs[0].meta["n"]) == 2


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"prompt": "a", "system": "Be brief."}, "add --chat"),
        ({"prompt": "a", "tools": [{"name": "add"}]}, "add --chat"),
        ({"prompt": "a", "enable_thinking": False}, "add --chat"),
        ({"prompt": "a", "sampling": "uniform"}, "write them as"),
        ({"prompt": "a", "response_format": "a poem"}, "json_schema"),
        ({"prompt": "a", "history": [["Hi", "Hello"]]}, "earlier turns"),
        ({"messages": [QUESTION], "tool_choice": "required"}, "Batch file"),
        ({"messages": [QUESTION], "tools": ["hammer"]}, "JSON schemas"),
        ({"messages": [QUESTION], "figure": {"bytes": None, "path": "cat.png"}}, "column `images`"),
        ({"prompt": "<image>Who?", "image_path": "cat.png"}, "column `images`"),
    ],
)
def test_a_setting_that_cannot_be_used_refuses_the_file_unless_it_is_data(row, words):
    _, (name, value) = row.items()
    with pytest.raises(FileError, match=f"the column '{name}'.*{words}.*--meta-column"):
        jobs_of([row])
    (job,) = jobs_of([row], meta_columns=[name])
    assert (job.meta, job.sampling, job.tools) == ({name: value}, SHARED, None)


@pytest.mark.parametrize("column", ["prompt", "messages"])
@pytest.mark.parametrize("first", ["role", "name"])
def test_a_chat_that_to_csv_has_mangled_is_never_sent_as_text(column, first, tmp_path):
    chat = [{first: "x"} | message for message in (SYSTEM, QUESTION)]
    datasets.Dataset.from_list([{column: chat}]).to_csv(tmp_path / "a.csv")
    with pytest.raises(ValueError, match="save the data set as JSON Lines"):
        jobs_of(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("row", "options", "words"),
    [
        ({"prompt": "a", "sampling": {"max_length": 3}}, {}, "unknown field `max_length`"),
        ({"prompt": "a", "gen_kwargs": {"do_sample": False}}, {}, "unknown field `do_sample`"),
        ({"prompt": "a", "sampling": {"max_new_tokens": 3, "max_tokens": 4}}, {}, "under two names"),
        ({"prompt": "a", "temperature": 25, "seed": 1}, {}, "mend the column temperature, or give --meta-column"),
        ({"prompt": "a", "max_tokens": 2, "sampling": {"max_tokens": 3}}, {}, "two of its columns set max_tokens"),
        ({"prompt": "a", "bad_words": "['a' 'b']"}, {}, "its bad_words cannot be read"),
        ({"prompt": "a", "stop": "['a' 'b']"}, {}, "its stop cannot be read"),
        ({"messages": [QUESTION], "tools": '[{"name": '}, {}, "its tools cannot be read"),
        ({"conversations": [{"from": "narrator", "value": "a"}]}, {}, "from 'narrator'"),
        ({"conversations": [{"role": "", "value": "a"}]}, {}, "from ''"),
        ({"messages": [SYSTEM, QUESTION], "system": "Other."}, {}, "keep one"),
        ({"messages": [SYSTEM, ANSWER]}, {"drop_answer": True}, "no question"),
        ({"messages": [{"role": "user", "question": "a"}]}, {}, "has no text"),
        ({"prompt_token_ids": [1]}, {"system": "Be brief."}, "token ids take no --system"),
    ],
)
def test_a_row_that_cannot_be_meant_names_the_cause(row, options, words):
    with pytest.raises(ValueError, match=words):
        jobs_of([row], **options)


def test_a_datasets_transform_and_choice_of_columns_hold():
    rows = datasets.Dataset.from_dict({"question": ["a"], "hidden": [1]})
    assert (
        jobs_of(rows.with_transform(lambda batch: {"prompt": [f"Q: {q}" for q in batch["question"]]}))[0].prompt
        == "Q: a"
    )
    assert jobs_of(rows.with_format(columns=["question"]), "question")[0].meta is None
    assert [job.prompt for job in jobs_of(pandas.Series(["a", "b"]))] == ["a", "b"]


@pytest.fixture
def shards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "data [v2]" / "train").mkdir(parents=True)
    for index in (1, 0):
        pyarrow.parquet.write_table(pyarrow.table({"prompt": [f"shard {index}"]}), folder / f"part-{index}.parquet")
    for name in ("README.md", "LICENSE.txt", "_SUCCESS", ".part-0.parquet.crc", "out.jsonl"):
        (folder / name).write_text("no prompt")
    return folder


def test_folders_globs_and_urls_give_their_files_in_order(shards, monkeypatch, caplog):
    output = str(shards / "out.jsonl")
    for prompts in (shards.parent, "data [v2]/train/", "**/*.parquet", f"file://{shards}", sorted(shards.glob("p*"))):
        assert [(job.id, job.prompt) for job in jobs_of(prompts, output=output)] == [("1", "shard 0"), ("2", "shard 1")]
    assert "LICENSE.txt" in caplog.text and "_SUCCESS" not in caplog.text
    assert next(read_records("*/*/p*", ReadOptions())).where == "row 1 of data [v2]/train/part-0.parquet"


@pytest.mark.parametrize("name", ["more.txt", "more.xlsx", "more.jsonl.lz4"])
def test_a_folder_is_refused_if_rows_would_be_left_out(shards, name):
    (shards / name).write_text("a prompt")
    with pytest.raises(FileError, match=f"also holds .*{name}"):
        jobs_of(shards, output=str(shards / "out.jsonl"))


def test_input_that_cannot_be_meant_is_refused(shards):
    mistakes = {
        "has no file of prompts": "*.csv",
        "give one split": datasets.DatasetDict(train=datasets.Dataset.from_dict({"prompt": ["a"]})),
        "names of files": [str(shards / "part-0.parquet")],
        "Client.submit": [Job(prompt="a")],
        "not int": 7,
        "the output is the input": shards / "out.jsonl",
    }
    for words, prompts in mistakes.items():
        with pytest.raises(FileError, match=words):
            jobs_of(prompts, output=str(shards / "out.jsonl"))
