"""The chat templates of real models, as TRL ships them."""

import importlib.util
from pathlib import Path

_FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
TEMPLATES = {file.stem: file.read_text() for file in sorted(_FOLDER.glob("*.jinja")) if "training" not in file.stem}

_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "The weather now", "parameters": _CITY}}]


def calling(*cities):
    functions = [{"name": "weather", "arguments": {"city": city}} for city in cities]
    calls = [{"id": "abcdefghi", "type": "function", "function": function} for function in functions]
    return {"role": "assistant", "content": "", "tool_calls": calls}
