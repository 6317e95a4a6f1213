import bz2
import csv
import gzip
import io
import itertools
import json
import lzma

import pandas
import pyarrow
import pyarrow.parquet
import pytest
import zstandard

from rollq import Job
from rollq.bulk import FileError, reading, tables
from rollq.bulk.prompts import make_job
from rollq.bulk.records import BadRecord, ReadOptions

ROWS = [
    {"id": 1, "prompt": 'Café, "au lait"; ]}\nwhy?', "gold": "a"},
    {"id": 2, "prompt": "two\\", "gold": "b"},
]
JOBS = [(str(row["id"]), row["prompt"], {"gold": row["gold"]}) for row in ROWS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'id,prompt,gold\n1,"Café, ""au lait""; ]}\nwhy?",a\n2,two\\,b\n'
SPARK = 'id,prompt,gold\n1,"Café, \\"au lait\\"; ]}\nwhy?",a\n2,two\\,b\n'
SPARK_NAME = "part-00000-0b5e7f2c-1d3a-4c6e-9f10-2a4b6c8d0e1f-c000.csv"
CHAT = [{"role": "user", "content": "hi"}]


@pytest.fixture
def read(tmp_path):
    def read(name, content, **given):
        """The jobs as (id, prompt, meta), and where the bad records are."""
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        options, jobs, bad = ReadOptions(**given), [], []
        for position, record in enumerate(reading.read_records(tmp_path / name, options), 1):
            if isinstance(record, BadRecord):
                bad.append(record.where)
            else:
                job = make_job(record, position, Job(prompt="-"), options)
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
    "zipped.jsonl.bz2": bz2.compress(JSONL.encode()),
    "zipped.csv.xz": lzma.compress(CSV.encode()),
    "zipped.JSONL.ZST": zstandard.compress(JSONL.encode()),
    "two-frames.jsonl.zst": b"".join(zstandard.compress(line) for line in JSONL.encode().splitlines(keepends=True)),
    "pandas.json": pandas.DataFrame(ROWS).to_json(),
    "pandas-indexed.json": pandas.DataFrame(ROWS).set_index("id").to_json(indent=2),
    "pandas.parquet.gz": pandas.DataFrame(ROWS).to_parquet(compression="gzip"),
    "spark.csv": SPARK,
    SPARK_NAME: SPARK,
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
    "export.csv": "Exported by,Ann,today\n\n" + CSV,
    "title.csv": "Prompts, March\n,,\n" + CSV + ",,\n",
    "semicolons.csv": 'sep=;\nID;Prompt;gold;\n1;"Café, ""au lait""; ]}\nwhy?";a;\n2;two\\;b;\n',
    "unicode-text.txt": 'id\tprompt\tgold\n1\t"Café, ""au lait""; ]}\nwhy?"\ta\n2\ttwo\\\tb\n'.encode("utf-16"),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_jobs(read, name):
    assert read(name, FORMS[name]) == (JOBS, [])


@pytest.mark.parametrize(("name", "content"), [("a.csv", CSV), ("a.tsv", "id\tprompt\n1\ta\n")])
def test_a_table_whose_quotes_have_one_reading_is_parsed_once(read, monkeypatch, name, content):
    passes, rows = [], tables._rows
    monkeypatch.setattr(tables, "_rows", lambda *arguments: passes.append(name) or rows(*arguments))
    assert read(name, content)[0] and len(passes) == 1


@pytest.mark.parametrize("chunk", [1, 2, 3, 7])
def test_an_array_may_be_cut_anywhere(read, monkeypatch, chunk):
    monkeypatch.setattr(reading, "_CHUNK", chunk)
    assert read("a.json", json.dumps(ROWS, indent=1)) == (JOBS, [])


@pytest.mark.parametrize(
    "text",
    [
        *("Où est la crème brûlée à Noël?", "½ of 25°C ± 2", "5 € or £4", "Straße", "“this”", "\x1b[31mred\x1b[0m"),
        *('<meta charset="windows-1252"> é', "# coding: cp1252 é", "%PDF- is what?", "a" * 200_000 + "é"),
    ],
    ids=itertools.count(),
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_is_read_in_each_of_its_forms(read, text, encoding):
    assert read("a.txt", f"{text}\n".encode(encoding)) == ([("1", text, None)], [])


@pytest.mark.parametrize(
    ("encoding", "text"),
    [("cp1253", "Πόσο κάνει δύο και δύο;"), ("cp1254", "İki kere beş kaç?"), ("cp1252", "12 ÷ 3?"), ("gbk", "二加二")],
)
def test_a_code_page_is_refused_until_it_is_named(read, encoding, text):
    content = f"id,prompt\n1,plain\n2,{text}\n".encode(encoding)
    with pytest.raises(FileError, match=r"line 3 .* --encoding"):
        read("a.csv", content)
    assert read("a.csv", content, encoding=encoding) == ([("1", "plain", None), ("2", text, None)], [])


@pytest.mark.parametrize(("name", "line"), [("a.txt", "{}"), ("a.jsonl", '"{}"')])
def test_a_damaged_byte_is_placed_and_garbles_nothing(read, name, line):
    lines = [line.format(text).encode() + b"\n" for text in ("crème brûlée", "déjà vu", "Noël")]
    with pytest.raises(FileError, match=r"line 2 has a byte after '.?déj' that is not utf-8"):
        read(name, lines[0] + lines[1].replace("à".encode(), b"\xe0") + lines[2])


def test_an_unknown_encoding_is_refused(read):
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
        (
            "a.tsv",
            'id\tprompt\n1\t"Stop" he said\n2\t"Go"\n3\ta 5" nail\n',
            {},
            ['"Stop" he said', '"Go"', 'a 5" nail'],
        ),
        ("a.tsv", 'id\tprompt\n1\t"a, b"\n2\t"a ""b"""\n', {}, ["a, b", 'a "b"']),
        ("a.tsv", '"id"\t"prompt"\n1\t"Go"\n', {}, ["Go"]),
        ("a.tsv", 'id\tprompt\n1\t"Stop\n2\tnow"\n', {"format": "unquoted-tsv"}, ['"Stop', 'now"']),
        ("a.tsv", 'id\tprompt\n1\t"Stop\n2\tnow"\n', {"format": "csv"}, ["Stop\n2\tnow"]),
        (SPARK_NAME, 'id,prompt\n1,\\frac\n2,"\\\\frac, too"\n', {}, ["\\frac", "\\frac, too"]),
        ("a.csv", 'id,prompt\n1,"C:\\"\n2,"\\\\frac, too"\n', {}, ["C:\\", "\\\\frac, too"]),
        ("a.csv", "text,kind\nName a fruit.,prompt\n", {"prompt_field": "text"}, ["Name a fruit."]),
        ("a.csv", "My questions\nprompt\nName a fruit.\n", {}, ["Name a fruit."]),
        ("a.csv", "Exported by,Ann\n\nprompt,gold\n// a comment?\n", {}, ["// a comment?"]),
        ("a.yaml", "- a\n", {"format": "txt"}, ["- a"]),
        ("a", "id,prompt\n1,a\n", {"format": "csv"}, ["a"]),
        ("a.csv", 'id,prompt\n1,"[{""x"": 1}] is what?"\n', {}, ['[{"x": 1}] is what?']),
        ("a.txt", "Say it in one word, prompt\n", {}, ["Say it in one word, prompt"]),
        ("a.tsv", 'id\tprompt\n1\t[{"role": "admin"}] is who?\n', {}, ['[{"role": "admin"}] is who?']),
        ("a.csv", "prompt,gold\na,1\nPrompt,Gold\nb,2\n", {}, ["a", "b"]),
        ("a.csv", "prompt\n```python\nx = 1\n```\n", {}, ["```python", "x = 1", "```"]),
        ("a.jsonl", json.dumps({"prompt": f"{CHAT} is it a chat?"}), {}, [f"{CHAT} is it a chat?"]),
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
        ("a.jsonl", '{"prompt": "a"}\n' + "[" * 100_000 + '\n{"prompt": "b"}\n', "line 2"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt": oops},\n{"prompt": "b"}\n]', "item 2 (line 3)"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt": "b"},', "the end (line 3), where the array should close"),
        ("a.json", 'note\n[\n{"prompt": "a"},\n{"prompt": "b"}\n]', "item 1 (line 1)"),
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
        ("a", bytes(1000), "not text"),
        ("a", gzip.compress(b"a"), "not text"),
        ("a.jsonl.zst", zstandard.compress(JSONL.encode())[:-5], "cut short"),
        ("a.jsonl.xz", lzma.compress(JSONL.encode())[:-5], "cut short"),
        ("a.csv", 'id,prompt\n1,a\n2,"never closed\n3,b\n', "a quote on line 3 is not closed"),
    ],
    ids=itertools.count(),
)
def test_an_unreadable_file_names_the_cause(read, name, content, message):
    with pytest.raises(FileError, match=message):
        read(name, content)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,kind\nName a fruit.,prompt\nBanana,answer\n", r"\(text, kind\).*--prompt-field"),
        ("a.csv", ",text,kind\n0,Name a fruit,prompt\n1,Banana,answer\n", "--prompt-field"),
        ("a.csv", "text;kind\n\nName a fruit.;prompt\nBanana;answer\n", "--prompt-field"),
        ("a.csv", "word\napple\nprompt\npear\n", "--prompt-field"),
        ("a.tsv", 'id\tprompt\n1\t"Stop\n2\tnow"\n', "line 2.*--format unquoted-tsv"),
        ("a.tsv", 'id\tprompt\n1\t"Stop"\n2\t"Go"\n', "line 2.*--format unquoted-tsv"),
        ("a.tsv", 'id\tprompt\tnote\n1\t"Stop\n2\tnow"\n3\tx\ty\n', "line 2.*--format unquoted-tsv"),
        ("a.csv", "text,kind\r\r\nName a fruit,prompt\r\r\nBanana,answer\r\r\n", "--prompt-field"),
        ("a.txt", "id, prompt\n1, Name a fruit.\n", "--format txt"),
        ("a.csv", "Prompt\nid,prompt\n1,a\n", "line 1 or line 2"),
        ("a.csv", "Prompt,\n,\nid,prompt\n1,a\n", "line 1 or line 3"),
        ("a.csv", "prompt,gold\na,1\ngold,prompt\n2,b\n", "line 3 has the header again"),
        ("a.csv", "| prompt | gold |\n|---|:--|\n| Hi | 1 |\n", "Markdown"),
        ("a.csv.zip", b"PK\3\4", "unpack it"),
        *(("a.json", pandas.DataFrame(ROWS).to_json(orient=one), "records") for one in ("split", "table", "index")),
        ("a.yaml", "- prompt: Name a fruit.\n", "no .yaml files"),
        ("a.rtf", "{\\rtf1 Name a fruit.}\n", "no .rtf files"),
        ("a.html", "<p>Name a fruit.</p>\n", "no .html files"),
        ("a.md.gz", gzip.compress(b"# Questions\n"), "no .md files"),
        ("a.txt", "<!DOCTYPE html>\n<title>Sign in</title>\n", "--format txt"),
        ("a", "question,answer\nName a fruit.,Banana\n", "--format txt"),
        ("a.txt", "Name a fruit.\tBanana\nName a city.\tParis\n", "--format txt"),
    ],
    ids=itertools.count(),
)
def test_a_file_that_could_give_wrong_prompts_is_refused(read, name, content, message):
    with pytest.raises(FileError, match=message):
        read(name, content)


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_whatever_the_csv_module_writes_is_read_back(read, delimiter, quoting):
    prompts = ['"Go"', "a\tb", 'say \\"hi\\"', "C:\\", "a; b, c | d", "two\n\nlines", " padded ", "prompt"]
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([("Prompt", "x"), *((p, 1) for p in prompts)])
    jobs, bad = read("a.tsv" if delimiter == "\t" else "a.csv", file.getvalue())
    assert ([prompt for _, prompt, _ in jobs], bad) == (prompts, [])
