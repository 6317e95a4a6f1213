import gzip
import itertools
import json

import pyarrow
import pyarrow.parquet
import pytest

from rollq import Job
from rollq.bulk import FileError, json_input
from rollq.bulk.prompts import JobMaker
from rollq.bulk.reading import open_input
from rollq.bulk.records import BadRecord

ROWS = [
    {"id": 1, "prompt": 'Café, "au lait"; ]}\nwhy?', "gold": "a"},
    {"id": 2, "prompt": "two\\", "gold": "b"},
]
JOBS = [(str(row["id"]), row["prompt"], {"gold": row["gold"]}) for row in ROWS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'id,prompt,gold\n1,"Café, ""au lait""; ]}\nwhy?",a\n2,two\\,b\n'
CHAT = [{"role": "user", "content": "hi"}]


@pytest.fixture
def read(tmp_path):
    def read(name, content, prompt_field=None, chat=False, encoding=None):
        """The jobs as (id, prompt, meta), and where the bad records are."""
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        maker, jobs, bad = JobMaker(Job(prompt="-"), prompt_field, chat), [], []
        for position, record in enumerate(open_input(tmp_path / name, prompt_field, encoding).records, 1):
            if isinstance(record, BadRecord):
                bad.append(record.where)
            else:
                job = maker.job(record, position)
                jobs.append((job.id, job.prompt, job.meta))
        return jobs, bad

    return read


FORMS = {
    "plain.jsonl": JSONL,
    "bom.jsonl": JSONL.encode("utf-8-sig"),
    "crlf-and-blanks.jsonl": "\r\n" + JSONL.replace("\n", "\r\n \r\n"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "unmarked-utf16.jsonl": JSONL.encode("utf-16-be"),
    "capitals.jsonl": JSONL.replace('"id"', '"ID"').replace('"prompt"', '"Prompt"'),
    "float-ids.jsonl": JSONL.replace(": 1,", ": 1.0,"),
    "zipped.jsonl.gz": gzip.compress(JSONL.encode()),
    "lines.json": JSONL,
    "json-lines-without-suffix": JSONL,
    "one-line.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2),
    "from-jq.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "fenced.jsonl": f"```json\n// From a chat\n{JSONL}```\n",
    "fenced.json": f"```json\n{json.dumps(ROWS, indent=2)}\n```\n",
    "fenced.csv": f"```csv\n{CSV}```\n",
    "plain.csv": CSV,
    "excel.csv": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "ansi.csv": CSV.encode("cp1252"),
    "title.csv": "Prompts, March\n,,\n" + CSV + ",,\n",
    "semicolons.csv": 'sep=;\nID;Prompt;gold;\n1;"Café, ""au lait""; ]}\nwhy?";a;\n2;two\\;b;\n',
    "unicode-text.txt": 'id\tprompt\tgold\n1\t"Café, ""au lait""; ]}\nwhy?"\ta\n2\ttwo\\\tb\n'.encode("utf-16"),
    "table-without-suffix": CSV,
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_jobs(read, name):
    assert read(name, FORMS[name]) == (JOBS, [])


@pytest.mark.parametrize("chunk", [1, 2, 3, 7])
def test_an_array_may_be_cut_anywhere(read, monkeypatch, chunk):
    monkeypatch.setattr(json_input, "_CHUNK", chunk)
    assert read("a.json", json.dumps(ROWS, indent=1)) == (JOBS, [])


@pytest.mark.parametrize(
    "text",
    [
        *("Où est la crème brûlée à Noël?", "½ of 25°C ± 2", "5 € or £4", "Straße", "“this”", "\x1b[31mred\x1b[0m"),
        *('<meta charset="windows-1252"> é', "# coding: cp1252 é", "%PDF- is what?", "a" * 200_000 + "é"),
    ],
    ids=itertools.count(),
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_the_encoding_is_detected(read, text, encoding):
    assert read("a.txt", f"{text}\n".encode(encoding)) == ([("1", text, None)], [])


@pytest.mark.parametrize(
    ("encoding", "text"),
    [("cp1252", "Compute 12 ÷ 3."), ("cp1251", "Сколько будет два плюс два?"), ("gbk", "二加二等于多少")],
)
def test_a_code_page_is_told_by_its_language_and_named(read, encoding, text, caplog):
    jobs, _ = read("a.csv", ("id,prompt\n" + "".join(f"{id},{text}\n" for id in range(50))).encode(encoding))
    assert {prompt for _, prompt, _ in jobs} == {text} and "--encoding" in caplog.text


def test_a_named_encoding_is_used(read):
    assert read("a.csv", "prompt\nлюди\n".encode("cp1251"), encoding="cp1251") == ([("1", "люди", None)], [])
    assert read("a.txt", "é\n".encode() + b"\xff\n", encoding="utf-8") == ([("1", "é", None)], ["line 2"])
    with pytest.raises(FileError, match="no encoding 'klingon'"):
        read("a.txt", "a", encoding="klingon")


def test_parquet_drops_the_fields_that_a_message_lacks(read, tmp_path):
    chats = [CHAT, [{"role": "tool", "content": "4", "name": "add"}]]
    pyarrow.parquet.write_table(pyarrow.table({"Messages": chats, "gold": [1, 2]}), tmp_path / "made")
    jobs, _ = read("a.parquet", (tmp_path / "made").read_bytes())
    assert jobs == [("1", chats[0], {"gold": 1}), ("2", chats[1], {"gold": 2})]


@pytest.mark.parametrize(
    ("name", "content", "options", "prompts"),
    [
        ("a.txt", "one, prompt, two\n\n  {indented}\n", {}, ["one, prompt, two", "  {indented}"]),
        ("a.txt", "hi\n", {"chat": True}, [CHAT]),
        ("a.csv", 'prompt\nyes, and no\n"a ""b"""\n', {}, ["yes, and no", 'a "b"']),
        ("a.tsv", 'id\tprompt\n1\t"Stop" she said\n', {}, ['"Stop" she said']),
        ("a.csv", 'prompt_token_ids,prompt\n"[1, 2]",text\n', {}, [[1, 2]]),
        ("a.csv", f'id,prompt\n1,"{CHAT}"\n', {}, [CHAT]),
        ("a.csv", "The Question,prompt\nthis,that\n", {"prompt_field": "the question"}, ["this"]),
        ("a.json", '["a", "b"]', {}, ["a", "b"]),
        ("a.jsonl", "[1, 2]\n[3]\n", {}, [[1, 2], [3]]),
    ],
)
def test_prompts(read, name, content, options, prompts):
    jobs, bad = read(name, content, **options)
    assert ([prompt for _, prompt, _ in jobs], bad) == (prompts, [])


@pytest.mark.parametrize(
    ("name", "content", "where"),
    [
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": \n{"prompt": "b"}\n', "line 3"),
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": "\xff"}\n{"prompt": "b"}\n', "line 2"),
        ("a.jsonl", '{"prompt": "a"}\n' + "[" * 100_000 + '\n{"prompt": "b"}\n', "line 2"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt": oops},\n{"prompt": "b"}\n]', "item 2 (line 3)"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt": "b"},', "the end (line 3), where the array should close"),
        ("a.json", 'note\n[\n{"prompt": "a"},\n{"prompt": "b"}\n]', "item 1 (line 1)"),
        ("a.csv", 'id,prompt\n1,a\n2,"never closed\n3,b\n', "line 3"),
        ("a.csv", "id,prompt\n1,a\n2,not, quoted\n3,b\n", "line 3"),
    ],
    ids=itertools.count(),
)
def test_a_bad_record_is_placed_and_costs_no_other(read, name, content, where):
    jobs, bad = read(name, content)
    assert ([prompt for _, prompt, _ in jobs], bad) == (["a", "b"], [where])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "question,answer\na,b\n", "found: question, answer.*--prompt-field"),
        ("a.csv", "prompt,x,x\na,b,c\n", "two columns called 'x'"),
        ("a.xlsx", b"PK\x03\x04rest", "save it as CSV"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-12], "cut short"),
        ("a.parquet", b"PAR1 and no more", "damaged"),
        ("a.bin", bytes(1000), "not text"),
    ],
    ids=itertools.count(),
)
def test_an_unreadable_file_names_the_cause(read, name, content, message):
    with pytest.raises(FileError, match=message):
        read(name, content)
