"""A chat's prompt has the ids of transformers' `apply_chat_template`."""

import json
from types import SimpleNamespace

import pytest

from rollq import Job, Sampling
from tests.support.models import make_tokenizer

# It shows every field of every message, and every option.
TEMPLATE = (
    "{{ tools | tojson }}{{ documents }}{{ effort }}"
    "{% for message in messages %}<{{ message | dictsort | rejectattr(0, 'eq', 'content') | list | tojson }}>"
    "{{ message.content }}<|end|>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
QUESTION = {"role": "user", "content": "Why?"}
CALL = {"type": "function", "function": {"name": "look", "arguments": {"b": 1, "a": [None]}}}
TEXT_CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": '{"b":1}'}}


def look(place: str):
    """Look somewhere.

    Args:
        place: Where to look.
    """


CHATS = {
    "reasoning": ([QUESTION, {"role": "assistant", "content": "So.", "reasoning_content": "Hm."}, QUESTION], {}),
    "own fields": ([{"role": "developer", "content": "Be brief.", "thinking": "x", "weight": 0}, QUESTION], {}),
    "no content": ([QUESTION, {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": {"n": 1}}], {}),
    "arguments as text": ([QUESTION, {"role": "assistant", "content": None, "tool_calls": [TEXT_CALL]}], {}),
    "parts": ([{"role": "user", "content": [{"type": "text", "text": "a", "cache": True}]}], {}),
    "a function as a tool": ([QUESTION], {"tools": [look]}),
    "no tools": ([QUESTION], {"tools": []}),
    "options": ([QUESTION], {"documents": [{"title": "a", "text": "b"}], "effort": "low"}),
    "no generation prompt": ([QUESTION], {"add_generation_prompt": False}),
    "a prefilled answer": ([QUESTION, {"role": "assistant", "content": "Because"}], {"continue_final_message": True}),
    "truncation": ([QUESTION], {"truncation": True, "max_length": 9}),
}


async def prompt_ids(rig, chat, template, **options):
    fields = {"tools": options.pop("tools", None), "chat_template": template, "chat_template_kwargs": options}
    (result,) = await rig.client.generate([chat], Sampling(max_tokens=1), timeout=120, **fields)
    assert result.error is None
    return result.prompt_ids.tolist()


@pytest.mark.parametrize("name", CHATS)
async def test_the_ids_are_those_of_transformers(dense, name):
    chat, options = CHATS[name]
    given = {"add_generation_prompt": "continue_final_message" not in options} | options
    expected = make_tokenizer().apply_chat_template(chat, chat_template=TEMPLATE, return_dict=False, **given)
    assert await prompt_ids(dense, chat, TEMPLATE, **options) == expected


async def test_openais_forms_are_made_plain_for_a_template_that_fails_on_them(dense):
    template = (
        "{{ '>' + messages[0].content }}{{ messages[1].tool_calls[0].function.arguments.items() | list | tojson }}"
    )
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    chat = [{"role": "user", "content": parts}, {"role": "assistant", "content": None, "tool_calls": [TEXT_CALL]}]
    assert await prompt_ids(dense, chat, template) == make_tokenizer().encode(">a\nb" + json.dumps([["b", 1]]))


async def test_a_message_keeps_its_own_fields_when_it_is_made_plain(dense):
    template = "{% for m in messages %}{{ m.mood }}{{ m.content.n if m.content.n else '>' + m.content }}{% endfor %}"
    parts = [{"type": "text", "text": "a"}]
    chat = [{"role": "user", "content": parts, "mood": "calm"}, {"role": "tool", "content": {"n": 1}}]
    assert await prompt_ids(dense, chat, template) == make_tokenizer().encode("calm>a1")


async def test_text_parts_are_joined_for_a_template_that_would_drop_them(dense):
    template = "<{{ messages[0].content if messages[0].content is string }}>"
    chat = [{"role": "user", "content": [{"type": "text", "text": "a"}]}]
    assert await prompt_ids(dense, chat, template) == make_tokenizer().encode("<a>")


async def test_malformed_arguments_fail_the_job_and_are_not_replaced(dense):
    template = "{{ messages[1].tool_calls[0].function.arguments.items() | list | tojson }}"
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": '{"b":'}}
    chat = [QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}]
    (result,) = await dense.client.generate([chat], Sampling(max_tokens=1), timeout=120, chat_template=template)
    assert result.error.code == "invalid_job"


async def test_a_models_template_holds_where_vllm_picks_a_tokenizer_of_its_own(tmp_path):
    from rollq_worker.engines.vllm.flags import parse_flags
    from rollq_worker.engines.vllm.front_end import Renderer
    from rollq_worker.engines.vllm.images import Images
    from rollq_worker.settings import Settings

    (tokenizer := make_tokenizer()).save_pretrained(tmp_path)
    model_config = SimpleNamespace(tokenizer=str(tmp_path), tokenizer_revision=None, trust_remote_code=False)
    own, flags = SimpleNamespace(tokenizer=object(), mm_processor=None), parse_flags(Settings())
    llm = SimpleNamespace(renderer=own, model_config=model_config, vllm_config=SimpleNamespace(speculative_config=None))
    renderer = Renderer(own, flags, model_config, Images(llm, flags))
    expected = tokenizer.apply_chat_template([QUESTION], add_generation_prompt=True, return_dict=False)
    assert (await renderer.render(Job(prompt=[QUESTION]))).tokens.tolist() == expected
