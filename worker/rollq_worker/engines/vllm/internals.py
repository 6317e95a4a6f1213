"""Checks each import, call, field and flag that this folder takes from vLLM against the source of a release.

Most of them are no public API, and some are used only after a crash or an update. A worker therefore checks them all
at its start, and `make check-vllm` does for every supported release. The check reads source and inspects no objects,
because many of those exist only in another process. When you use a new class of vLLM's, add it to `_RECEIVERS`.
Where releases differ, write `if hasattr(VLLM_CLASS, "name")`: only the branch that would run is checked.
"""

import ast
import importlib.util
import zipfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from rollq_schemas.limits import NEWEST_VLLM, OLDEST_VLLM
from rollq_schemas.text import listing
from rollq_worker.settings import StartupError

_ENGINE = "vllm.v1.engine"
# What this folder's variables hold. Every attribute and call on one of them is checked against that class. A name with
# a leading dot stands for that attribute of anything, and one with a file's name holds only in that file.
# A name with brackets stands for what that function returns.
_RECEIVERS = {
    f"{_ENGINE}.EngineCoreRequest": ["core_request"],
    f"{_ENGINE}.EngineCoreOutput": ["recording.py:step"],
    f"{_ENGINE}.async_llm.AsyncLLM": ["llm", ".llm", "._llm"],
    f"{_ENGINE}.core_client.AsyncMPClient": ["core", ".engine_core"],
    f"{_ENGINE}.core_client.DPLBAsyncMPClient": ["requests.py:self._client"],
    f"{_ENGINE}.core_client.BackgroundResources": [".resources"],
    f"{_ENGINE}.output_processor.OutputProcessor": ["processor", ".output_processor"],
    f"{_ENGINE}.output_processor.OutputProcessorOutput": ["recording.py:_process()"],
    f"{_ENGINE}.output_processor.RequestState": ["state", "._state"],
    f"{_ENGINE}.output_processor.RequestOutputCollector": ["collector", "._collector", "patches.py:type()"],
    f"{_ENGINE}.parallel_sampling.ParentRequest": ["parent"],
    f"{_ENGINE}.detokenizer.IncrementalDetokenizer": ["detokenizer", ".detokenizer"],
    f"{_ENGINE}.logprobs.LogprobsProcessor": [".logprobs_processor"],
    "vllm.v1.request.Request": ["scheduled"],
    "vllm.v1.structured_output.StructuredOutputManager": ["narrowing.py:self._manager"],
    "vllm.v1.structured_output.request.StructuredOutputRequest": [".structured_output_request"],
    "vllm.v1.structured_output.backend_types.StructuredOutputGrammar": ["narrowing.py:grammar"],
    "vllm.v1.metrics.stats.RequestStateStats": ["stats"],
    "vllm.v1.metrics.stats.SchedulerStats": ["scheduler_stats"],
    "vllm.v1.metrics.stats.RequestSpecDecodeMetrics": ["drafts"],
    "vllm.v1.metrics.stats.PrefixCacheStats": ["lookups"],
    "vllm.v1.metrics.loggers.StatLoggerManager": ["manager"],
    "vllm.v1.metrics.loggers.PrometheusStatLogger": ["patches.py:prometheus"],
    "vllm.v1.worker.gpu_worker.Worker": ["worker", "._worker", "extension.py:self"],
    "vllm.v1.worker.gpu.model_runner.GPUModelRunner": [".model_runner"],
    "vllm.outputs.RequestOutput": ["final"],
    "vllm.outputs.CompletionOutput": ["generation.py:output", "recording.py:output", "turns.py:output"],
    "vllm.outputs.SamplingMask": ["output.sampling_mask"],
    "vllm.logprobs.FlatLogprobs": ["flat"],
    "vllm.logprobs.Logprob": ["generation.py:entry"],
    "vllm.sampling_params.SamplingParams": ["params", "whole", "sampling_params", "tokenised", "requests.py:asked"],
    "vllm.renderers.base.BaseRenderer": ["renderer", ".renderer", "front_end.py:self._renderer"],
    "vllm.entrypoints.openai.models.serving.OpenAIServingModels": [".openai_serving_models"],
    "vllm.entrypoints.anthropic.serving.AnthropicServingMessages": [".anthropic_serving_messages"],
    "vllm.engine.arg_utils.AsyncEngineArgs": ["launch.py:args"],
    "vllm.platforms.interface.Platform": ["current_platform"],
    "vllm.config.vllm.VllmConfig": ["vllm_config", ".vllm_config", "engine.py:self._config"],
    "vllm.config.model.ModelConfig": ["model_config", ".model_config"],
    "vllm.config.parallel.ParallelConfig": ["parallel", ".parallel_config"],
    "vllm.config.scheduler.SchedulerConfig": [".scheduler_config"],
    "vllm.config.profiler.ProfilerConfig": [".profiler_config"],
    "vllm.config.reasoning.ReasoningConfig": ["narrowing.py:reasoning", ".reasoning_config"],
    "vllm.config.lora.LoRAConfig": ["self._lora"],
    "vllm.config.cache.CacheConfig": ["launch.py:cache"],
    "vllm.lora.request.LoRARequest": ["adapter", "loaded.request"],
    "vllm.lora.worker_manager.WorkerLoRAManager": [".lora_manager"],
    "vllm.lora.model_manager.LoRAModelManager": ["lora_manager"],
    "vllm.lora.lora_model.LoRAModel": ["lora"],
    "vllm.distributed.parallel_state.GroupCoordinator": ["get_pp_group()"],
    "vllm.distributed.weight_transfer.base.WeightTransferEngine": ["receiving.py:self._engine", "receiving.py:engine"],
    "vllm.model_executor.model_loader.reload.types.LayerReloadingInfo": ["rank_patches.py:reloading"],
}
_FLAG_RECEIVERS = ("flags", "self._flags")
# Parsed flags have the fields of the engine's arguments and of the front end's, whose module has moved.
_FLAG_CLASSES = (
    "vllm.engine.arg_utils.AsyncEngineArgs",
    "vllm.entrypoints.common.cli_args.FrontendArgs",
    "vllm.entrypoints.launchers.cli_args.FrontendArgs",
)
_MISSING = "does not exist"


class Use(NamedTuple):
    file: str
    line: int
    name: str
    problem: str | None
    only_on_a_cpu: bool

    def __str__(self) -> str:
        return f"{self.name} {self.problem or 'fits'} ({self.file}:{self.line})"


class Definition(NamedTuple):
    module: str
    node: ast.AST


class VllmSource:
    """The definitions in vLLM's source, read without running it."""

    def __init__(self, root: Path | zipfile.Path) -> None:
        """`root` holds the `vllm` package. It is a folder or a wheel."""
        self._root = root
        self._module = cache(self._read_module)
        self.members = cache(self._find_members)

    def find(self, module: str, name: str) -> Definition | None:
        """It follows re-exports."""
        if (found := self._module(module)) is None:
            return None
        tree, package = found
        for node in _top_level(tree.body):
            if name in _names(node):
                return Definition(module, node)
            if isinstance(node, ast.ImportFrom):
                base = package.rsplit(".", node.level - 1)[0] if node.level else ""
                origin = ".".join(filter(None, [base, node.module]))
                for alias in node.names:
                    if (alias.asname or alias.name) == name and origin != module:
                        return self.find(origin, alias.name)
        submodule = self._module(f"{module}.{name}")
        return submodule and Definition(f"{module}.{name}", submodule[0])

    def _read_module(self, name: str) -> tuple[ast.Module, str] | None:
        """Its tree, and the package that its relative imports start from."""
        path = name.replace(".", "/")
        for file, package in ((f"{path}/__init__.py", name), (f"{path}.py", name.rpartition(".")[0])):
            if (self._root / file).exists():
                return ast.parse((self._root / file).read_bytes()), package
        return None

    def _find_members(self, definition: Definition) -> dict[str, ast.AST]:
        """The names of a module, or those of a class with its bases and what its methods assign to `self`."""
        module, node = definition
        members: dict[str, ast.AST] = {}
        body = list(_top_level(getattr(node, "body", [])))
        for statement in body:
            for alias in statement.names if isinstance(statement, ast.ImportFrom) else ():
                members[alias.asname or alias.name] = statement
        for base in getattr(node, "bases", ()):
            base = base.value if isinstance(base, ast.Subscript) else base
            if isinstance(base, ast.Name) and (parent := self.find(module, base.id)):
                members |= self.members(parent)
        for item in ast.walk(node) if isinstance(node, ast.ClassDef) else ():
            match item:
                case ast.Attribute(ast.Name("self"), name, ast.Store()):
                    members.setdefault(name, item)
        return members | {name: statement for statement in body for name in _names(statement)}


def _top_level(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for node in body:
        yield from _top_level(node.body + node.orelse) if isinstance(node, ast.If | ast.Try) else [node]


def _names(node: ast.AST) -> list[str]:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return [node.name]
    targets = [node.target] if isinstance(node, ast.AnnAssign) else getattr(node, "targets", [])
    return [target.id for target in targets if isinstance(target, ast.Name)]


def require_a_fit(*, on_a_cpu: bool) -> None:
    if misfits := [str(use) for use in _installed_misfits() if on_a_cpu or not use.only_on_a_cpu]:
        raise StartupError(
            f"this vLLM has changed what rollq relies on: {listing(misfits, 10)}. "
            f"Upgrade rollq, or install a release of vLLM from {OLDEST_VLLM} to {NEWEST_VLLM}"
        )


@cache
def _installed_misfits() -> list[Use]:
    if (spec := importlib.util.find_spec("vllm")) is None or spec.origin is None:
        raise StartupError("vLLM is not installed: install rollq with its `gpu` or `cpu` extra")
    return [use for use in uses_of_vllm(VllmSource(Path(spec.origin).parents[1])) if use.problem]


def uses_of_vllm(source: VllmSource) -> list[Use]:
    files = sorted(Path(__file__).parent.glob("*.py"))
    return [use for file in files for use in FileCheck(file.name, file.read_bytes(), source).uses()]


class FileCheck:
    def __init__(self, file: str, code: str | bytes, source: VllmSource) -> None:
        self._file, self._tree, self._source = file, ast.parse(code), source
        self._classes = {name.removeprefix(f"{file}:"): path for path, names in _RECEIVERS.items() for name in names}
        self._imported: dict[str, Definition | None] = {}

    def uses(self) -> Iterator[Use]:
        for_a_cpu = {node for top in self._tree.body if "_cpu_" in getattr(top, "name", "") for node in ast.walk(top)}
        for node in self._reached(self._tree):
            for name, problem in self._uses_in(node):
                yield Use(self._file, getattr(node, "lineno", 0), name, problem, node in for_a_cpu)

    def _reached(self, node: ast.AST) -> Iterator[ast.AST]:
        """The nodes in the order of the code, without the branches that are for other releases."""
        yield node
        children = list(ast.iter_child_nodes(node))
        match node:
            case ast.If(ast.Call(ast.Name("hasattr"), [owner, ast.Constant(name)]), body, orelse):
                if (members := self._members_of(owner)) is not None:
                    children = [*(body if name in members else orelse)]
        for child in children:
            yield from self._reached(child)

    def _uses_in(self, node: ast.AST) -> Iterator[tuple[str, str | None]]:
        match node:
            case ast.ImportFrom(str(module), aliases) if module.partition(".")[0] == "vllm":
                for alias in aliases:
                    found = self._imported[alias.asname or alias.name] = self._source.find(module, alias.name)
                    yield f"{module}.{alias.name}", None if found else _MISSING
            case ast.Attribute(owner, name):
                yield from self._attributes(owner, [name])
            case ast.Call(ast.Attribute(_, "set_defaults"), _, keywords):
                yield from self._attributes(ast.Name("flags"), [keyword.arg for keyword in keywords if keyword.arg])
            case ast.Call(ast.Attribute(owner, name)) if member := (self._members_of(owner) or {}).get(name):
                yield f"{self._name_of(owner)}.{name}", _call_problem(node, member, {})
            case ast.Call(ast.Name(name)) if found := self._imported.get(name):
                yield name, _call_problem(node, found.node, self._source.members(found))
            case ast.GeneratorExp() | ast.DictComp():
                # This covers `getattr(OWNER, name) for name in NAMES`, where NAMES is a constant of the file.
                names = self._strings_in(node.generators[0].iter)
                for call in ast.walk(node):
                    match call:
                        case ast.Call(ast.Name("getattr"), [owner, ast.Name()]):
                            yield from self._attributes(owner, names)

    def _attributes(self, owner: ast.expr, names: list[str]) -> Iterator[tuple[str, str | None]]:
        if (members := self._members_of(owner)) is not None:
            # The names that rollq adds to vLLM's objects all have its own name in them.
            for name in (name for name in names if "rollq" not in name):
                yield f"{self._name_of(owner)}.{name}", None if name in members else _MISSING

    def _paths_of(self, owner: ast.expr) -> tuple[str, ...]:
        text = f"{ast.unparse(owner.func)}()" if isinstance(owner, ast.Call) else ast.unparse(owner)
        path = self._classes.get(text) or (isinstance(owner, ast.Attribute) and self._classes.get(f".{owner.attr}"))
        return _FLAG_CLASSES if text in _FLAG_RECEIVERS else (path,) if path else ()

    def _name_of(self, owner: ast.expr) -> str:
        return next(iter(self._paths_of(owner)), ast.unparse(owner)).rpartition(".")[2]

    def _members_of(self, owner: ast.expr) -> dict[str, ast.AST] | None:
        """None means that `owner` is not known to be vLLM's."""
        if paths := self._paths_of(owner):
            classes = filter(None, (self._source.find(*path.rsplit(".", 1)) for path in paths))
            return {name: member for found in classes for name, member in self._source.members(found).items()}
        found = self._imported.get(ast.unparse(owner))
        return self._source.members(found) if found and isinstance(found.node, ast.ClassDef | ast.Module) else None

    def _strings_in(self, expression: ast.expr) -> list[str]:
        constants = {ast.unparse(one.targets[0]): one.value for one in self._tree.body if isinstance(one, ast.Assign)}
        strings = []
        for node in ast.walk(expression):
            match node:
                case ast.Constant(str(text)):
                    strings.append(text)
                case ast.Name(name) if name in constants:
                    strings += self._strings_in(constants[name])
        return strings


def _call_problem(call: ast.Call, target: ast.AST, members: dict[str, ast.AST]) -> str | None:
    keywords = {keyword.arg for keyword in call.keywords if keyword.arg}
    if isinstance(target, ast.ClassDef):
        if "__init__" not in members:
            unknown = keywords - members.keys()
            return f"has no field {', '.join(sorted(unknown))}" if unknown and target.body[1:] else None
        target = members["__init__"]
    if not isinstance(target, ast.FunctionDef | ast.AsyncFunctionDef):
        return None
    spec = target.args
    positional = [arg.arg for arg in spec.posonlyargs + spec.args]
    required = positional[: len(positional) - len(spec.defaults)]
    positional, required = ([name for name in names if name not in ("self", "cls")] for names in (positional, required))
    required += [arg.arg for arg, default in zip(spec.kwonlyargs, spec.kw_defaults, strict=True) if default is None]
    if not spec.kwarg and (unknown := keywords - {*positional, *(arg.arg for arg in spec.kwonlyargs)}):
        return f"takes no argument {', '.join(sorted(unknown))}"
    if not spec.vararg and len(call.args) > len(positional):
        return f"takes only {len(positional)} positional arguments"
    unpacks = any(isinstance(arg, ast.Starred) for arg in call.args) or any(k.arg is None for k in call.keywords)
    if not unpacks and (missing := set(required) - keywords - set(positional[: len(call.args)])):
        return f"needs the argument {', '.join(sorted(missing))}"
    return None
