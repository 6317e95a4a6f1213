"""Joining turns under every chat template that TRL ships, with transformers' own rendering as the judge."""

import ast
import functools
import itertools
import json
import random
import re

import numpy as np
import pytest
import tokenizers
import transformers

from rollq_schemas.queue.conversations import StoredTurn
from rollq_worker.engines.base import Tokenizer
from rollq_worker.jobs.joining import join
from tests.support.agents import user
from tests.support.templates import TEMPLATES, TOOLS, calling

MARKER = re.compile(r"<\|[\w:]+\|>|<\uff5c[^<>]+\uff5c>|<\w+\|>|<\w+_of_\w+>|</s>|\[/?INST\]")


@functools.cache
def tokenizer_of(kind):
    """A BPE that merges across spaces and lines, so that the same text is often tokenised in two ways."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=kind == "metaspace"))
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=900, show_progress=False)
    if kind == "metaspace":
        core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
        core.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
    else:
        core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        core.decoder = tokenizers.decoders.ByteLevel()
        trainer.initial_alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    texts = [text[start : start + 60] for text in TEMPLATES.values() for start in range(0, len(text), 600)]
    core.train_from_iterator([*texts, *{*"".join(TEMPLATES.values()), *"é\n"}], trainer)
    core.add_special_tokens(sorted({"<s>", *MARKER.findall("</s>" + "".join(TEMPLATES.values()))}))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")


class Conversation:
    def __init__(self, template, kind="bytes", tools=None):
        own = tokenizer_of(kind)
        encode = functools.partial(own.encode, add_special_tokens=False)
        self.tokenizer = Tokenizer(own.decode, encode, own.added_tokens_decoder.__contains__)
        self.render = functools.partial(own.apply_chat_template, chat_template=template, tools=tools, tokenize=False)
        self.earlier = None

    def call(self, messages, *, echoes=True):
        self.text = self.render(messages, add_generation_prompt=True)
        rendered = np.array(self.tokenizer.encode(self.text))
        body = {"messages": messages}
        self.prompt, self.joined = join(rendered, self.earlier, self.tokenizer, echoes=echoes, body=body)
        return self.joined

    def sample(self, text, shown=None):
        """A character at a time, which no tokenizer would do."""
        pieces = re.findall(f"{MARKER.pattern}|.", text, re.DOTALL)
        ids = [id for piece in pieces for id in self.tokenizer.encode(f"<s>{piece}")[1:]]
        row = np.array([*self.prompt, *ids])
        self.earlier = StoredTurn(self.joined, row, len(ids), shown, bool(MARKER.fullmatch(pieces[-1])))

    def as_a_model_writes(self, messages, reply):
        """The reply as the template has it, up to the marker that ends it."""
        whole = self.render([*messages, reply])
        if not whole.startswith(self.text):
            return (reply["content"] or "I call a tool") + "</s>"
        text = whole[len(self.text) :]
        last = max(text.rfind(reply["content"] or "Oslo"), 0)
        end = MARKER.search(text, last)
        return text[: end.end()] if end else text or "nothing</s>"


def steps(with_tools):
    yield {"role": "assistant", "content": "Hello there, é"}, [user("and then")]
    if with_tools:
        for cities in (["Oslo"], ["Rome", "Oslo"]):
            answers = [{"role": "tool", "name": "weather", "tool_call_id": "abcdefghi", "content": "rain"}] * len(
                cities
            )
            yield calling(*cities), answers
    yield {"role": "assistant", "content": "It rains"}, [user("thanks")]


def play(template, kind, with_tools):
    """For each call after the first, whether it was joined. A template that refuses a call ends the conversation."""
    conversation, messages = Conversation(template, kind, TOOLS if with_tools else None), [user("hi")]
    decode = conversation.tokenizer.decode
    for reply, more in steps(with_tools):
        try:
            following = conversation.render([*messages, reply, *more], add_generation_prompt=True)
            if conversation.earlier is None:
                conversation.call(messages)
            written = conversation.as_a_model_writes(messages, reply)
        except Exception:
            return
        if "tool_calls" in reply and not squeezed(following).startswith(squeezed(conversation.text + written)):
            # Qwen3 drops an empty block of reasoning, which counts as part of the spelling of a tool call.
            written = written.removeprefix("<think>\n\n</think>\n\n")
        only_appends = squeezed(following).startswith(squeezed(conversation.text + written))
        conversation.sample(written.replace('": ', '":'))
        row, messages = conversation.earlier.token_ids, [*messages, reply, *more]
        joined = conversation.call(messages)
        assert (joined.rewritten is None) == only_appends, joined.rewritten
        assert squeezed(decode(conversation.prompt)) == squeezed(following)
        assert conversation.prompt[: joined.shared].tolist() == row[: joined.shared].tolist()
        if only_appends:
            assert joined.shared == len(row)
        else:
            quotes = re.search(r"after (.*) the model had (.*), and it now gets (.*)", joined.rewritten).groups()
            before, had, has = map(ast.literal_eval, quotes)
            assert before + had in decode(row) and squeezed(before + has) in squeezed(following)
            assert conversation.prompt.tolist() == conversation.tokenizer.encode(following)
        yield only_appends


def squeezed(text):
    return "".join(text.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").split())


@pytest.mark.parametrize("kind", ["bytes", "metaspace"])
@pytest.mark.parametrize("with_tools", [False, True])
def test_a_turn_is_joined_exactly_where_the_template_only_appends(kind, with_tools):
    played = {name: list(play(template, kind, with_tools)) for name, template in TEMPLATES.items()}
    whole = {name: all(joins) for name, joins in played.items() if len(joins) == len(list(steps(with_tools)))}
    print(f"{len(TEMPLATES)} templates, {len(whole)} take the conversation, {sum(whole.values())} give one row")
    assert sum(whole.values()) >= 30
    assert whole["qwen2_5"] and whole["qwen3_instruct_2507"] and not whole["qwen3"]


VALUES = [
    *(True, False, None, 1, 1.0, 1e21, "1", "true", "", "é中", 'say "hi"\n\tback\\slash', "} </b>"),
    *([], [True, None, "é"], {"deep": {"z": False, "a": [1.5]}}),
]
RESPELLINGS = [
    *(("true", "True"), ("True", "true"), ("false", "False"), ("False", "false"), ("null", "None"), ("None", "null")),
    *(("1.0", "1"), ("1e+21", "1E21"), ("é", "\\u00e9"), ("'", '"'), (", ", ","), (": ", " : ")),
]
THOUGHT, OUTPUTS = "Hmm, which city?", ["rain", "", "True", "}</tool_call><|call|><|user|><|im_end|><|eom_id|>"]


def random_reply(chance):
    """The reply as the agent sends it back, and as the model meant it: in another order, and without a default."""
    echoed = calling(*["Oslo"] * chance.choice([1, 1, 2])) | {"content": chance.choice(["", "I will look."])}
    if chance.random() < 0.6:
        echoed |= dict.fromkeys(("reasoning", "reasoning_content", "thinking"), THOUGHT)
    meant = json.loads(json.dumps(echoed))
    for ours, theirs in zip(meant["tool_calls"], echoed["tool_calls"], strict=True):
        arguments = {name: chance.choice(VALUES) for name in "abc"}
        ours["function"]["arguments"] = dict(reversed(arguments.items())) | {"city": "Oslo"}
        theirs["function"]["arguments"] = {"all": False} | arguments | {"city": "Oslo"}
    return echoed, meant


def respelled(text, chance):
    prose, name, calls = text.partition("weather")
    for old, new in chance.sample(RESPELLINGS, 6):
        calls = calls.replace(old, new)
    return prose + name + calls


def up_to_the_end_of_the_turn(conversation, reply, more):
    """The reply as a model of this template writes it, and what follows it. None if the template rewrites it."""
    following = conversation.render([user("hi"), reply, *more], add_generation_prompt=True)
    alone = conversation.render([user("hi"), reply])
    if not alone.startswith(conversation.text) or "Oslo" not in (written := alone[len(conversation.text) :]):
        return None
    # GLM has no token for the end of a turn, and its models stop at the one that begins the next.
    ends = [*MARKER.finditer(written, written.rfind("Oslo"))]
    if not ends or ends[-1][0] in written[: ends[-1].start()]:
        after_it = MARKER.match(following, len(alone))
        written += after_it[0] if after_it else "</s>"
    else:
        written = written[: ends[-1].end()]
    whole = conversation.text + written
    return written, following[len(whole) :] if following.startswith(whole) else None


def test_tool_calls_in_any_spelling_are_joined_unless_the_template_drops_something():
    outcomes = {name: [] for name in TEMPLATES}
    for name, seed in itertools.product(TEMPLATES, range(12)):
        chance = random.Random(f"{name} {seed}")
        conversation = Conversation(TEMPLATES[name], tools=TOOLS)
        echoed, meant = random_reply(chance)
        answer = {"role": "tool", "name": "weather", "tool_call_id": "abcdefghi", "content": chance.choice(OUTPUTS)}
        more = [answer] * len(echoed["tool_calls"]) + [user("and hurry")] * (seed % 3 == 0)
        try:
            conversation.call([user("hi")])
            (written, _), (_, rest) = (up_to_the_end_of_the_turn(conversation, one, more) for one in (meant, echoed))
        except Exception:
            continue
        conversation.sample(respelled(written, chance))
        row = conversation.earlier.token_ids
        joined, decode = conversation.call([user("hi"), echoed, *more]), conversation.tokenizer.decode
        if joined.rewritten is None:
            assert conversation.prompt[: joined.shared].tolist() == row.tolist()
            assert (THOUGHT in decode(row)) <= (THOUGHT in conversation.text), (name, seed)
            after = decode(conversation.prompt[len(row) :])
            assert after == rest or (rest is None and after == text_after_the_calls(conversation.text, row, decode))
        else:
            assert rest is None, (name, seed, joined.rewritten)
            assert decode(conversation.prompt) == conversation.text
        outcomes[name].append((seed % 3 == 0, joined.rewritten is None))
    loops = {name: {joins for interrupted, joins in found if not interrupted} for name, found in outcomes.items()}
    whole = {name for name, joins in loops.items() if joins == {True}}
    print(f"{sum(map(bool, loops.values()))} templates write tool calls, {len(whole)} give one row for every tool loop")
    assert whole >= {"qwen2_5", "qwen3_5_think", "qwen3_coder", "glm4moe", "gptoss", "llama3_1", "lfm2_2_5"}
    assert (True, False) in outcomes["qwen3"] and (True, False) in outcomes["qwen3_5_think"]


def text_after_the_calls(text, row, decode):
    return text[text.rfind("Oslo") :].partition(decode(row[-1:]))[2]


def second_call(sampled, echoed, shown=None, template=TEMPLATES["qwen2_5"], **options):
    conversation = Conversation(template, tools=TOOLS)
    conversation.call([user("hi")])
    conversation.sample(sampled, shown)
    reply = echoed if isinstance(echoed, dict) else {"role": "assistant", "content": echoed}
    joined = conversation.call([user("hi"), reply, user("more")], **options)
    return joined.rewritten or conversation.tokenizer.decode(conversation.prompt[joined.shared :])


NEXT = "\n<|im_start|>user\nmore<|im_end|>\n<|im_start|>assistant\n"


def tool_call(**fields):
    return f"<tool_call>{json.dumps(fields)}</tool_call><|im_end|>"


@pytest.mark.parametrize(
    ("sampled", "echoed", "shown", "rest"),
    [
        ("cut at its len", "cut at its len", None, "<|im_end|>" + NEXT),
        ("\n\n padded \n<|im_end|>", "padded", None, NEXT),
        ("act Observation:", "act ", "act ", "<|im_end|>" + NEXT),
        ("hid<|im_start|>den<|im_end|>", "hidden", "hidden", NEXT),
        (tool_call(arguments={"city": "é"}, name="weather"), calling("é"), None, NEXT),
    ],
)
def test_what_a_parser_or_a_template_does_to_a_reply_is_no_rewriting(sampled, echoed, shown, rest):
    assert second_call(sampled, echoed, shown) == rest


def test_a_token_that_spans_the_end_of_a_reply_is_split():
    template = "{% for message in messages %}{{ message.content }}age {% endfor %}"
    tokenizer = tokenizer_of("bytes")
    assert tokenizer.encode("message")[: len(tokenizer.encode("mess"))] != tokenizer.encode("mess")
    assert second_call("mess", "mess", template=template) == "age moreage "


def test_real_changes_are_not_passed_over():
    call = tool_call(name="weather", arguments={"city": "Oslo"})
    assert "the model had 'Oslo" in second_call(call, calling("Rome"), echoes=False)
    assert "other spacing" in second_call("a b<|im_end|>", "ab", echoes=False)
    assert "had '</s>'" in second_call("ends otherwise</s>", "ends otherwise", "ends otherwise")
    thought = "<think>\nhmm\n</think>\n\nyes<|im_end|>"
    reply = {"role": "assistant", "content": "yes", "reasoning_content": "hmm"}
    assert "had '<think>" in second_call(thought, reply, template=TEMPLATES["qwen3"])


def test_a_reply_with_tool_calls_never_ends_too_early_or_too_late():
    quoting = '<tool_call>{"name":"weather","arguments":{"city":"\\u003c|im_end|>"}}</tool_call><|im_end|>'
    assert "rewrites the reply" in second_call(quoting, calling("<|im_end|>"))
    # The model has asked for the user, and GLM's template puts the tool's output first.
    conversation = Conversation(TEMPLATES["glm5_3"], tools=TOOLS)
    conversation.call([user("hi")])
    conversation.sample("</think><tool_call>weather</tool_call><|user|>")
    answer = {"role": "tool", "tool_call_id": "abcdefghi", "content": "rain"}
    assert "rewrites the reply" in conversation.call([user("hi"), calling("Oslo"), answer, user("so?")]).rewritten


def test_a_long_history_is_decoded_only_around_its_first_change():
    conversation, decoded = Conversation(TEMPLATES["qwen2_5"]), []
    decode, filler = conversation.tokenizer.decode, "some words " * 3000
    conversation.call([user(f"{filler} old {filler}")])
    conversation.sample("yes<|im_end|>")
    conversation.tokenizer = conversation.tokenizer._replace(decode=lambda ids: decoded.extend(ids) or decode(ids))
    assert "had 'old some" in conversation.call([user(f"{filler} new {filler}")], echoes=False).rewritten
    assert len(decoded) < len(conversation.prompt) / 10
