"""A chat makes the same job in whichever containers a data-set library hands it over."""

import collections
import types

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from openai.types.chat import ChatCompletionMessage

from rollq import InvalidJob, Job
from rollq_schemas.codec.jobs import encode_job

CALLS = [{"id": "1", "type": "function", "function": {"arguments": "{}", "name": "look"}}]
CHAT = [
    {"role": "user", "content": "Why?", "tool_calls": []},
    {"role": "assistant", "content": "", "tool_calls": CALLS},
]
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"required": ["place"]}}}]

CONTAINERS = {
    "a tuple": tuple,
    "a deque of read-only mappings": lambda rows: collections.deque(map(types.MappingProxyType, rows)),
    "a cell of pandas": lambda rows: pa.table({"cell": [rows]}).to_pandas()["cell"][0],
    "a series": pd.Series,
    "a frame": pd.DataFrame,
    "an Arrow scalar": lambda rows: pa.array([rows])[0],
    "an Arrow array": pa.array,
    "an Arrow table": pa.Table.from_pylist,
    "a data set": datasets.Dataset.from_list,
    "a data set's row as numpy": lambda rows: datasets.Dataset.from_dict({"a": [rows]}).with_format("numpy")[0]["a"],
}


def encoded(**fields):
    return encode_job(Job(id="a", **fields)).job


@pytest.mark.parametrize("name", CONTAINERS)
def test_chats_and_tools(name):
    held = CONTAINERS[name]
    options = {"documents": held(TOOLS), "enable_thinking": np.False_}
    assert encoded(prompt=held(CHAT), tools=held(TOOLS), chat_template_kwargs=options) == encoded(
        prompt=CHAT, tools=TOOLS, chat_template_kwargs={"documents": TOOLS, "enable_thinking": False}
    )


def test_a_message_of_openais_client():
    assert encoded(prompt=[CHAT[0], ChatCompletionMessage(**CHAT[1])]) == encoded(prompt=CHAT)


@pytest.mark.parametrize("held", [pd.Series, pa.array, lambda ids: pa.scalar(ids), lambda ids: np.array(ids, object)])
def test_token_ids(held):
    assert encoded(prompt=held([3, 1, 2])) == encoded(prompt=[3, 1, 2])


def test_what_pandas_fills_in_is_no_field():
    chat = [{"role": "user", "content": "a", "name": "b"}, {"role": "user", "content": "c"}]
    frame = pd.DataFrame(chat)
    for held in (frame, frame.to_dict("records"), frame.convert_dtypes(), [row for _, row in frame.iterrows()]):
        assert encoded(prompt=held) == encoded(prompt=chat)
    with pytest.raises(InvalidJob, match="needs a content"):
        encoded(prompt=[{"role": "user", "content": float("nan")}])
