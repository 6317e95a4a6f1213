"""Chats with tools, and the ways in which the data-set libraries save them or hand them over."""

import json

import datasets
import duckdb
import pandas
import polars
import pyarrow
import pyarrow.feather
import pyarrow.parquet


def _row(id, tool, properties, arguments):
    function = {"name": tool, "description": "Looks it up.", "parameters": {"type": "object", "properties": properties}}
    call = {"type": "function", "function": {"name": tool, "arguments": arguments}}
    messages = [
        {"role": "user", "content": f"Use {tool}."},
        {"role": "assistant", "content": "", "reasoning_content": "A tool knows.", "tool_calls": [call]},
        {"role": "tool", "content": "found"},
    ]
    tools = [{"type": "function", "function": function}]
    return {"id": id, "tools": tools, "messages": messages, "chat_template_kwargs": {"show_all": True}, "gold": id * 2}


# No two rows have the same fields, so Arrow pads each of them.
ROWS = [
    _row("a", "weather", {"city": {"type": "string"}}, {"city": "Zürich"}),
    _row("b", "train", {"seats": {"type": "integer", "minimum": 1}}, {"seats": 2}),
    _row("c", "clock", {}, {}),
    {
        "id": "d",
        "messages": [{"role": "user", "content": "Hi"}],
        "chat_template_kwargs": {"show_all": True},
        "gold": "dd",
    },
]


def _table(rows):
    return pyarrow.Table.from_struct_array(pyarrow.array(rows))


def _dataset(rows):
    return datasets.Dataset.from_list([{"tools": None} | row for row in rows], on_mixed_types="use_json")


def _as_json_text(rows):
    return [{name: one if isinstance(one, str) else json.dumps(one) for name, one in row.items()} for row in rows]


def _jsonl(rows, path):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


WRITERS = {
    "plain.jsonl": _jsonl,
    "pyarrow.parquet": lambda rows, path: pyarrow.parquet.write_table(_table(rows), path),
    "pandas.parquet": lambda rows, path: pandas.DataFrame(rows).to_parquet(path),
    "pandas-read-back.parquet": lambda rows, path: _table(rows).to_pandas().to_parquet(path),
    "polars.parquet": lambda rows, path: polars.DataFrame(rows).write_parquet(path),
    "datasets.parquet": lambda rows, path: _dataset(rows).to_parquet(path),
    "datasets-padded.parquet": lambda rows, path: datasets.Dataset(_table(rows)).to_parquet(path),
    "json-text.parquet": lambda rows, path: pandas.DataFrame(_as_json_text(rows)).to_parquet(path),
    "datasets-padded.jsonl": lambda rows, path: datasets.Dataset(_table(rows)).to_json(path),
    "polars.jsonl": lambda rows, path: polars.DataFrame(rows).write_ndjson(path),
    "pandas.csv": lambda rows, path: pandas.DataFrame(rows).to_csv(path, index=False),
    "feather.arrow": lambda rows, path: pyarrow.feather.write_feather(_table(rows), path),
    "saved-to-disk": lambda rows, path: _dataset(rows).save_to_disk(path),
}
HOLDERS = {
    "list": list,
    "generator": iter,
    "Dataset": _dataset,
    "padded Dataset": lambda rows: datasets.Dataset(_table(rows)),
    "shuffled Dataset": lambda rows: _dataset(rows[::-1]).select(range(len(rows))[::-1]).with_format("numpy"),
    "IterableDataset": lambda rows: _dataset(rows).to_iterable_dataset(),
    "pyarrow": _table,
    "to_pylist": lambda rows: _table(rows).to_pylist(),
    "pandas": pandas.DataFrame,
    "pandas from Arrow": lambda rows: _table(rows).to_pandas(),
    "polars": polars.DataFrame,
    "polars from a Dataset": lambda rows: _dataset(rows).to_polars(),
    "DuckDB": lambda rows: duckdb.from_arrow(_table(rows)),
    "pandas with an index": lambda rows: pandas.DataFrame(rows).set_index("id"),
}
FORMS = [*WRITERS, *HOLDERS]


def in_form(form, rows, folder):
    """What a user would give to `rollq.run`."""
    if form in HOLDERS:
        return HOLDERS[form](rows)
    WRITERS[form](rows, folder / form)
    return folder / form
