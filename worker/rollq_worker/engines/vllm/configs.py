"""Whether an update changes anything besides the weights, which a running engine cannot follow.

An update passes if a worker that was started on it, with the same flags, would do as this one does. Trainers save the
same settings in other words, so both sides are read by transformers, and what it makes of them is compared. A file that
an update lacks changes nothing. No code of an update is ever run.
"""

import contextlib
import importlib.util
import inspect
import json
import re
import tempfile
from collections.abc import Iterator, Mapping
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import transformers

from rollq_schemas.text import describe
from rollq_schemas.weights import BASE_PREFIX, CONFIG_FILES, TOKENIZER_FILES, matches
from rollq_worker.engines.base import Refused

Files = Mapping[str, bytes]
Fields = dict[str, Any]

# These fields concern only training, saving or drafting. The end tokens are compared with the generation config, and
# the tensors show whether the head is tied and which layers are quantised.
_HARMLESS = re.compile(
    r"_.*|(torch_)?dtype|(transformers_)?version|architectures|auto_map|name_or_path|(pad|bos|eos)_token_id"
    r"|use_cache|return_dict|output_(attentions|hidden_states|router_logits)|\w+_implementation|num_logits_to_keep"
    r"|initializer_\w+|\w*(dropout|pdrop|layerdrop|drop_path|jitter_noise|aux_loss|z_loss)\w*|gradient_checkpointing"
    r"|pretraining_tp|chunk_size_feed_forward|id2label|label2id|problem_type|num_nextn_predict_layers|\w*mtp_\w+"
    r"|tie_word_embeddings|quantization_status|modules_to_not_convert|ignored?(_layers)?"
)
_HARMLESS_IN_A_PROCESSOR = re.compile(r"_.*|\w+_(type|class)|auto_map|chat_template|transformers_version")
# vLLM takes these from a generation config as the defaults of API requests. The values are those that have no effect.
_SAMPLING = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "max_new_tokens": None, "skip_special_tokens": True}
_SAMPLING |= {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
_PROCESSOR_PARTS = {"image_processor": "preprocessor_config.json", "video_processor": "video_preprocessor_config.json"}
_TEKKEN = "tekken.json"
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
# Tokenizers with one vocabulary can still differ in how they normalise, split and frame a text.
_TEXT = " It's  12345.67, isn't it ?\r\n\n\tcamelCase(x_1) CAF\u00c9 cafe\u0301 \ufb01 \u4f60\u597d \U0001f642 "


def read_configs(folder: Path) -> dict[str, bytes]:
    return {file.name: file.read_bytes() for file in folder.iterdir() if matches(file.name, CONFIG_FILES)}


class Configs:
    """The files that the engine started from. They are kept in memory, because a trainer may prune their folder."""

    def __init__(self, folder: Path, model_config: Any, *, has_own_template: bool = False) -> None:
        self._files, self.model_config = read_configs(folder), model_config
        self._has_own_tokenizer = model_config.skip_tokenizer_init or Path(model_config.tokenizer) != folder
        self._has_own_template = has_own_template or self._has_own_tokenizer
        self._passed: Files = self._files

    def check(self, files: Files) -> None:
        if files.items() <= self._passed.items():
            return
        for name in files:
            # An unreadable file is refused even where no comparison would get to it.
            if name.endswith(".json") and files[name] != self._files.get(name):
                _json(files, name)
        for differences in (self._model, self._generation, self._tokenizer, self._template, self._processor):
            try:
                difference = next(differences(files), None)
            except Refused:
                raise
            except Exception as error:
                what = differences.__name__.removeprefix("_")
                raise Refused(f"its {what} settings cannot be read ({describe(error)}); save them again") from error
            if difference is not None:
                raise Refused(
                    f"its {difference}; an update changes only weights, so undo that in the trainer, or start workers "
                    "from this checkpoint on a new queue"
                )
        self._passed = files

    def check_adapter(self, files: Files) -> None:
        """Beside an adapter, the files describe the model that it was trained on."""
        files = {name.removeprefix(BASE_PREFIX): content for name, content in files.items()}
        if "config.json" in files:
            # It is usual to train an adapter on a model that is quantised otherwise than the served one.
            config, key = _json(files, "config.json"), "quantization_config"
            config[key] = _json(self._files, "config.json").get(key)
            files["config.json"] = json.dumps({k: v for k, v in config.items() if v or k != key}).encode()
        self.check(files)

    def _model(self, files: Files) -> Iterator[str]:
        if "config.json" not in self._files:
            if "params.json" in files:
                theirs, mine = (_flat(_json(side, "params.json")) for side in (files, self._files))
                yield from _differences("params.json", theirs, mine, theirs.keys() | mine.keys())
            return
        if "config.json" not in files:
            return
        running, stated = self.model_config.hf_config, _json(files, "config.json")
        try:
            kind = transformers.CONFIG_MAPPING[_json(self._files, "config.json")["model_type"]]
            config = _parsed(self._files, kind)
        except Exception:
            # transformers cannot read this model's config, as with --trust-remote-code, so the engine's class does.
            config = _parsed(self._files, type(running))
        is_text_alone = config.model_type != stated.get("model_type") == config.get_text_config().model_type
        if not is_text_alone and stated.get("model_type") != config.model_type:
            yield _difference("config", "model_type", stated.get("model_type"), config.model_type)
        other = _parsed(files, type(config.get_text_config() if is_text_alone else config))
        if is_text_alone:
            quantisation = {"quantization_config": getattr(config, "quantization_config", None)}
            config, running = config.get_text_config(), running.get_text_config()
            config.update(quantisation if quantisation["quantization_config"] else {})
        mine, theirs, in_effect = map(_fields, (config, other, running))
        for key in sorted(mine.keys() | theirs.keys()):
            # What --hf-overrides has changed may come as the checkpoint has it, or as the engine does.
            is_in_effect = key in in_effect and in_effect[key] == theirs.get(key)
            if mine.get(key) != theirs.get(key) and not is_in_effect and _matters(key, theirs, mine, config):
                yield _difference("config", key, theirs.get(key), mine.get(key))

    def _generation(self, files: Files) -> Iterator[str]:
        source = self.model_config.generation_config
        if source not in ("auto", "vllm") or not files.keys() & {"config.json", "generation_config.json"}:
            return
        mine, theirs = _generation_config(self._files), _generation_config(files)
        # A model that was built from its config alone has never seen the rest, so what it lacks is no decision.
        # Some files on the Hub have that mark too, though their authors have added sampling settings.
        is_built = [side.get("_from_model_config") and not side.keys() & _SAMPLING for side in (theirs, mine)]
        has_file = "generation_config.json" in files
        is_partial = (is_built[0] and not is_built[1]) or not has_file
        if (their_ends := _ends(theirs)) != (my_ends := _ends(mine)):
            # vLLM also stops at the tokenizer's end token, which transformers' Trainer adds to both configs.
            known = _ends(_stated_in_config(self._files)) if is_partial else set()
            if (their_ends - my_ends - known if is_partial else their_ends ^ my_ends) - {self._end_token}:
                yield _difference("generation config", "eos_token_id", sorted(their_ends), sorted(my_ends))
        for key, neutral in _SAMPLING.items() if source == "auto" and has_file else ():
            values = [neutral if side.get(key) is None else side[key] for side in (theirs, mine)]
            is_ignored = key in self.model_config.override_generation_config or (is_partial and key not in theirs)
            if values[0] != values[1] and not is_ignored:
                yield _difference("generation config", key, *values)

    @cached_property
    def _end_token(self) -> int | None:
        with contextlib.suppress(Exception):
            end: int | None = _load_tokenizer(self._files).eos_token_id
            return end
        return None

    def _tokenizer(self, files: Files) -> Iterator[str]:
        patterns = (*TOKENIZER_FILES, *_TOKENIZER_SETTINGS)
        given = {name: content for name, content in files.items() if matches(name, patterns)}
        if self._has_own_tokenizer or given.items() <= self._files.items():
            return
        if _TEKKEN in given.keys() & self._files.keys() and _json(given, _TEKKEN) != _json(self._files, _TEKKEN):
            yield f"{_TEKKEN} is not the running model's"
        try:
            mine = _load_tokenizer(self._files)
            text = _TEXT + " a ".join(mine.get_added_vocab())
        except Exception:
            # This tokenizer needs code of its own, so only its vocabulary files can be compared.
            for name in given.keys() & self._files.keys():
                if matches(name, TOKENIZER_FILES) and given[name] != self._files[name]:
                    yield f"{name} is not the running model's"
            return
        has_vocabulary = any(matches(name, TOKENIZER_FILES) for name in given)
        replaced = patterns if has_vocabulary and "tokenizer_config.json" in given else ()
        theirs = _load_tokenizer({n: c for n, c in self._files.items() if not matches(n, replaced)} | given)
        vocabularies = [side.get_vocab() for side in (theirs, mine)]
        # A trainer may add a token to pad with, which no prompt holds.
        if theirs.pad_token not in vocabularies[1]:
            vocabularies[0].pop(theirs.pad_token, None)
        for token in sorted({token for token, _ in vocabularies[0].items() ^ vocabularies[1].items()}):
            yield _difference("tokenizer", f"the id of {token!r}", *(side.get(token) for side in vocabularies))
        their_facts, my_facts = (_behaviour(side, text) for side in (theirs, mine))
        yield from _differences("tokenizer", their_facts, my_facts, {"eos_token", "bos_token"})
        yield from (f"tokenizer differs in {key}" for key in my_facts if their_facts[key] != my_facts[key])

    def _template(self, files: Files) -> Iterator[str]:
        mine = _templates(self._files)
        if not self._has_own_template and any(template not in mine for template in _templates(files)):
            yield "chat template is not the running model's, and the workers have no --chat-template of their own"

    def _processor(self, files: Files) -> Iterator[str]:
        if all(files[name] == self._files.get(name) for name in files if name.endswith("processor_config.json")):
            return
        their_parts, my_parts = _processor_parts(files), _processor_parts(self._files)
        for part in sorted(their_parts.keys() & my_parts.keys()):
            theirs, mine = their_parts[part], my_parts[part]
            # Without the class, as without torchvision, the defaults are unknown, and only stated fields are compared.
            with contextlib.suppress(Exception):
                kind = getattr(transformers, mine[f"{part}_type"].removesuffix("Fast"))
                theirs, mine = (json.loads(kind.from_dict(dict(side)).to_json_string()) for side in (theirs, mine))
            theirs, mine = _flat(theirs), _flat(mine)
            keys = {key for key in theirs.keys() & mine.keys() if not _HARMLESS_IN_A_PROCESSOR.fullmatch(key)}
            yield from _differences(f"{part.replace('_', ' ')} config", theirs, mine, keys)


def _json(files: Files, name: str) -> Fields:
    try:
        content = json.loads(files.get(name, b"{}"))
    except ValueError as error:
        raise Refused(f"its {name} cannot be read ({describe(error)}); save it again") from None
    if not isinstance(content, dict):
        raise Refused(f"its {name} cannot be read, as it holds no JSON object; save it again")
    return content


def _difference(what: str, key: str, theirs: object, mine: object) -> str:
    return f"{what} has {key} = {theirs}, and the running model's {mine}"


def _differences(what: str, theirs: Fields, mine: Fields, keys: set[str]) -> Iterator[str]:
    return (_difference(what, k, theirs.get(k), mine.get(k)) for k in sorted(keys) if theirs.get(k) != mine.get(k))


def _flat(fields: Fields, prefix: str = "") -> Fields:
    """Nested fields get dotted names, and one that is None counts as absent."""
    flat: Fields = {}
    for key, value in fields.items():
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{key}.")
        elif value is not None:
            flat[prefix + key] = value
    return flat


def _parsed(files: Files, kind: Any) -> Any:
    with _on_disk({"config.json": files["config.json"]}) as folder:
        # Some classes fill in more on a second reading, and a trainer's config has been read once already.
        return kind.from_dict(kind.from_pretrained(folder).to_dict())


def _fields(config: Any) -> Fields:
    return _flat(json.loads(json.dumps(config.to_dict(), default=str)))


def _matters(key: str, theirs: Fields, mine: Fields, config: Any) -> bool:
    """Every field does, unless it is known to be harmless or no code reads it."""
    path = key.split(".")
    # `type` is the older name of `rope_type`, which transformers has filled in.
    if any(map(_HARMLESS.fullmatch, path)) or ("rope_parameters" in path and path[-1] == "type"):
        return False
    if "quantization_config" in path:
        # Quantisers fill in their defaults as they load a model.
        return path[-1] == "quant_method" or (key in theirs and key in mine)
    if path[-1] == "max_position_embeddings":
        # It only limits the length, unless it scales the rotary embedding.
        return any(name.endswith("rope_type") and value != "default" for name, value in theirs.items())
    if theirs.get(key, mine.get(key)) == mine.get(f"text_config.{key}"):
        return False
    while len(path) > 1 and isinstance(getattr(config, path[0], None), transformers.PreTrainedConfig):
        config = getattr(config, path.pop(0))
    if path[0] in inspect.signature(type(config)).parameters or path[0].startswith("rope_"):
        return True
    # Authors and tools add fields that the class does not know. If a trainer drops one that only vLLM reads, the
    # engine still computes what the trainer does.
    own_code = Path(inspect.getfile(type(config))).parent
    return path[0] in _fields_read_in(own_code) or (key in theirs and path[0] in _fields_read_in(_vllm_models()))


def _vllm_models() -> Path:
    spec = importlib.util.find_spec("vllm")
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).parent / "model_executor" / "models"


@cache
def _fields_read_in(source: Path) -> set[str]:
    reading = re.compile(rb"""config(?:\.|,\s*["'])(\w+)""")
    return {name.decode() for file in source.rglob("*.py") for name in reading.findall(file.read_bytes())}


def _stated_in_config(files: Files) -> Fields:
    config = _json(files, "config.json")
    return (config.get("text_config") or {}) | {key: value for key, value in config.items() if value is not None}


def _generation_config(files: Files) -> Fields:
    return _json(files, "generation_config.json") if "generation_config.json" in files else _stated_in_config(files)


def _ends(config: Fields) -> set[int]:
    ends = config.get("eos_token_id")
    return {ends} if isinstance(ends, int) else set(ends or ())


@contextlib.contextmanager
def _on_disk(files: Files) -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="rollq-configs-") as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        yield folder


def _load_tokenizer(files: Files) -> Any:
    if "tokenizer.json" in files:
        # transformers would prefer Mistral's own file, whose vocabulary is spelled otherwise than a trainer saves it.
        files = {name: content for name, content in files.items() if name != _TEKKEN}
    with _on_disk(files) as folder:
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def _behaviour(tokenizer: Any, text: str) -> Fields:
    backend, ids = getattr(tokenizer, "backend_tokenizer", None), tokenizer.encode(text)
    return {
        "eos_token": tokenizer.eos_token,
        "bos_token": tokenizer.bos_token,
        "its merges": backend and json.loads(backend.to_str())["model"].get("merges"),
        "how it encodes text": ids,
        "how it decodes tokens": tokenizer.decode(ids, clean_up_tokenization_spaces=False),
    }


def _templates(files: Files) -> list[str]:
    """A tokenizer and a processor may each have one, and both save theirs to the file that then comes first."""
    found: list[Any] = [files["chat_template.jinja"].decode()] if "chat_template.jinja" in files else []
    for name in () if found else ("chat_template.json", "processor_config.json", "tokenizer_config.json"):
        stated = _json(files, name).get("chat_template")
        found += [one["template"] for one in stated if one["name"] == "default"] if type(stated) is list else [stated]
    return [template.replace("\r\n", "\n").removesuffix("\n") for template in found if template]


def _processor_parts(files: Files) -> dict[str, Fields]:
    """transformers 5 saves in one file what earlier releases kept in three."""
    nested = _json(files, "processor_config.json")
    parts = {part: _json(files, name) for part, name in _PROCESSOR_PARTS.items()}
    if "feature_extractor_type" in parts["image_processor"]:
        parts["feature_extractor"] = parts["image_processor"]
    parts |= {part: fields for part, fields in nested.items() if isinstance(fields, dict)}
    parts["processor"] = {key: value for key, value in nested.items() if key not in parts}
    return {part: fields for part, fields in parts.items() if fields}
