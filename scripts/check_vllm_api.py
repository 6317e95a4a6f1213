"""Check the vLLM engine's imports, calls and fields against the source of an official wheel, without running it.

Usage: check_vllm_api.py VERSION, or the path of a wheel or of a folder that holds the `vllm` package.
"""

import ast
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path

ADAPTER = Path(__file__).parents[1] / "worker" / "rollq_worker" / "engines" / "vllm"

_ENGINE = "vllm.v1.engine"
# What the adapter's variables hold. Every attribute and call on one of them is checked against that class.
RECEIVERS = {
    f"{_ENGINE}.async_llm.AsyncLLM": ["llm", "self.llm"],
    f"{_ENGINE}.core_client.AsyncMPClient": ["core", "self.llm.engine_core"],
    f"{_ENGINE}.core_client.BackgroundResources": ["self.llm.engine_core.resources"],
    f"{_ENGINE}.output_processor.OutputProcessor": ["llm.output_processor", "self.llm.output_processor"],
    f"{_ENGINE}.output_processor.RequestState": ["state", "self._state"],
    f"{_ENGINE}.output_processor.RequestOutputCollector": ["collector", "self._collector"],
    f"{_ENGINE}.detokenizer.IncrementalDetokenizer": ["detokenizer", "state.detokenizer", "self._state.detokenizer"],
    f"{_ENGINE}.logprobs.LogprobsProcessor": ["self._state.logprobs_processor"],
    "vllm.v1.metrics.stats.RequestStateStats": ["stats"],
    "vllm.v1.metrics.stats.SchedulerStats": ["scheduler_stats"],
    "vllm.v1.metrics.stats.RequestSpecDecodeMetrics": ["drafts"],
    "vllm.v1.metrics.loggers.StatLoggerManager": ["manager"],
    "vllm.v1.worker.gpu_worker.Worker": ["worker"],
    "vllm.outputs.RequestOutput": ["final"],
    "vllm.outputs.CompletionOutput": ["output"],
    "vllm.outputs.SamplingMask": ["output.sampling_mask"],
    "vllm.logprobs.FlatLogprobs": ["flat"],
    "vllm.sampling_params.SamplingParams": ["params", "whole"],
    "vllm.lora.request.LoRARequest": ["adapter"],
    "vllm.renderers.base.BaseRenderer": ["renderer"],
    "vllm.engine.arg_utils.AsyncEngineArgs": ["args"],
    "vllm.config.vllm.VllmConfig": ["vllm_config", "self._config", "self.vllm_config"],
    "vllm.config.model.ModelConfig": ["model_config", "self._config.model_config", "vllm_config.model_config"],
    "vllm.config.parallel.ParallelConfig": ["parallel"],
    "vllm.config.scheduler.SchedulerConfig": ["self._config.scheduler_config"],
    "vllm.config.profiler.ProfilerConfig": ["self._config.profiler_config"],
    "vllm.config.lora.LoRAConfig": ["self._lora"],
    "vllm.config.cache.CacheConfig": ["vllm_config.cache_config", "cache"],
    "vllm.v1.metrics.stats.PrefixCacheStats": ["lookups"],
    "vllm.lora.model_manager.LoRAModelManager": ["lora_manager"],
    "vllm.lora.lora_model.LoRAModel": ["lora"],
    "vllm.model_executor.model_loader.reload.types.LayerReloadingInfo": ["reloading"],
}
# Parsed flags have the fields of the engine's arguments and of the front end's, whose module has moved.
FLAG_CLASSES = [
    "vllm.engine.arg_utils.AsyncEngineArgs",
    "vllm.entrypoints.common.cli_args.FrontendArgs",
    "vllm.entrypoints.launchers.cli_args.FrontendArgs",
]
# The CPU backend is supported at one release, on which the tests run it.
SKIPPED = {"cpu.py"}

Definition = tuple[str, ast.AST]


class Source:
    def __init__(self, root: Path | zipfile.Path) -> None:
        self._root = root
        self.module = cache(self._module)

    def _module(self, name: str) -> tuple[ast.Module, str] | None:
        """Its tree, and the package that its relative imports start from."""
        path = name.replace(".", "/")
        for file, package in ((f"{path}/__init__.py", name), (f"{path}.py", name.rpartition(".")[0])):
            if (self._root / file).exists():
                return ast.parse((self._root / file).read_text()), package
        return None

    def find(self, module: str, name: str) -> Definition | None:
        """Follows re-exports."""
        if (found := self.module(module)) is None:
            return None
        tree, package = found
        for node in _top_level(tree.body):
            if name in _names(node):
                return module, node
            if isinstance(node, ast.ImportFrom):
                base = package.rsplit(".", node.level - 1)[0] if node.level else ""
                origin = ".".join(filter(None, [base, node.module]))
                for alias in node.names:
                    if (alias.asname or alias.name) == name and origin != module:
                        return self.find(origin, alias.name)
        submodule = self.module(f"{module}.{name}")
        return submodule and (f"{module}.{name}", submodule[0])

    def members(self, definition: Definition) -> dict[str, ast.AST]:
        module, node = definition
        members: dict[str, ast.AST] = {}
        for item in _top_level(node.body) if isinstance(node, ast.Module) else ():
            for alias in item.names if isinstance(item, ast.ImportFrom) else ():
                members[alias.asname or alias.name] = item
        for base in getattr(node, "bases", ()):
            base = base.value if isinstance(base, ast.Subscript) else base
            if isinstance(base, ast.Name) and (parent := self.find(module, base.id)):
                members |= self.members(parent)
        for item in ast.walk(node):
            if (
                isinstance(item, ast.Attribute)
                and isinstance(item.ctx, ast.Store)
                and ast.unparse(item.value) == "self"
            ):
                members.setdefault(item.attr, item)
        return members | {name: item for item in getattr(node, "body", ()) for name in _names(item)}


def _top_level(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for node in body:
        yield from _top_level(node.body + node.orelse) if isinstance(node, ast.If | ast.Try) else [node]


def _names(node: ast.AST) -> list[str]:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return [node.name]
    targets = [node.target] if isinstance(node, ast.AnnAssign) else getattr(node, "targets", [])
    return [target.id for target in targets if isinstance(target, ast.Name)]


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


def check_file(code: str, source: Source) -> Iterator[tuple[int, str, str | None]]:
    """Each use of vLLM: its line, its name, and what is wrong with it."""
    tree = ast.parse(code)
    known = {name: source.find(*path.rsplit(".", 1)) for path, names in RECEIVERS.items() for name in names}
    flag_classes = filter(None, (source.find(*path.rsplit(".", 1)) for path in FLAG_CLASSES))
    flags = {name for found in flag_classes for name in source.members(found)}
    imported: dict[str, Definition | None] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] == "vllm":
            for alias in node.names:
                imported[alias.name] = found = source.find(node.module or "", alias.name)
                yield node.lineno, f"{node.module}.{alias.name}", None if found else "does not exist"
    classes = {
        name: found for name, found in imported.items() if found and isinstance(found[1], ast.ClassDef | ast.Module)
    }
    calls = {id(node.func): node for node in ast.walk(tree) if isinstance(node, ast.Call)}
    for node in ast.walk(tree):
        call = calls.get(id(node))
        if isinstance(node, ast.Name) and call and (found := imported.get(node.id)):
            yield node.lineno, node.id, _call_problem(call, found[1], source.members(found))
        elif isinstance(node, ast.Attribute) and (receiver := ast.unparse(node.value)) in (owners := known | classes):
            owner = owners[receiver]
            member = source.members(owner).get(node.attr) if owner else None
            problem = "does not exist" if member is None else call and _call_problem(call, member, {})
            yield node.lineno, ast.unparse(node), problem or None
        elif isinstance(node, ast.Attribute):
            names = [keyword.arg for keyword in call.keywords] if call and node.attr == "set_defaults" else []
            for name in [node.attr] if ast.unparse(node.value) in ("flags", "self._flags") else names:
                yield node.lineno, f"--{name}", None if name in flags else "does not exist"


def check(root: Path | zipfile.Path) -> int:
    source, uses, problems = Source(root), 0, 0
    for file in sorted(ADAPTER.glob("*.py")):
        for line, name, problem in () if file.name in SKIPPED else check_file(file.read_text(), source):
            uses, problems = uses + 1, problems + bool(problem)
            if problem:
                print(f"{file.name}:{line}: {name} {problem}")
    print(f"{uses} uses of vLLM checked, {problems} do not fit")
    return 1 if problems else 0


def main(target: str) -> int:
    if Path(target).exists():
        return check(Path(target) if Path(target).is_dir() else zipfile.Path(target))
    with tempfile.TemporaryDirectory() as folder:
        download = ["download", "-q", "--no-deps", "--only-binary", ":all:", "-d", folder, f"vllm=={target}"]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
        return check(zipfile.Path(next(Path(folder).glob("*.whl"))))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
