"""Prints what programs can rely on in whichever rollq this process imports, as a JSON list of facts."""

import enum
import importlib
import inspect
import json
import re
import typing

import msgspec
import typer

from rollq import Client
from rollq.cli.app import app
from rollq.gateway.app import Gateway
from rollq_worker.settings import Settings

INTEGRATIONS = [f"rollq.integrations.{name}" for name in ("arq", "skyrl", "trl", "verl")]
RECORDS = [f"rollq_schemas.{name}" for name in ("errors", "jobs", "results", "status")]
# The manual's examples import `rollq.cli.local`.
MODULES = ["rollq", "rollq.testing", "rollq.cli.local", "rollq_worker", *INTEGRATIONS, *RECORDS]


def of_signature(path, function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return
    yield f"{path} is {'async' if inspect.iscoroutinefunction(function) else 'not async'}"
    for position, parameter in enumerate(parameters):
        name, kind = parameter.name, parameter.kind
        if kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"{path} takes {kind.description} arguments"
            continue
        if kind != parameter.KEYWORD_ONLY:
            yield f"{path} takes {name} at position {position}"
        if kind != parameter.POSITIONAL_ONLY:
            yield f"{path} takes {name} by name"
        if parameter.default is parameter.empty:
            yield f"{path} requires {name}"
        else:
            yield from (f"{path} has {default}" for default in of_default(name, parameter.default))


def of_default(name, value):
    """A record's fields are facts of their own, since a record may gain fields."""
    if not isinstance(value, msgspec.Struct):
        return [re.sub(r" at 0x\w+", "", f"{name}={value!r}")]
    fields = msgspec.structs.asdict(value).items()
    return [
        f"{name}={type(value).__name__}",
        *(fact for key, one in fields for fact in of_default(f"{name}.{key}", one)),
    ]


def of_object(path, value):
    yield f"{path} exists"
    if inspect.isclass(value) or inspect.isfunction(value):
        yield from of_signature(path, value)
    if inspect.isclass(value):
        yield from (f"{path} is a {base.__name__}" for base in value.__mro__ if issubclass(base, BaseException))
        for name in {*dir(value), *getattr(value, "__annotations__", ())}:
            if not name.startswith("_") or (inspect.isfunction(getattr(value, name, None)) and name.endswith("__")):
                yield from of_object(f"{path}.{name}", getattr(value, name, None))


def of_module(name):
    module = importlib.import_module(name)
    own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
    if name == "rollq.cli.local":
        own = ["local_fleet"]
    for key in getattr(module, "__all__", None) or [key for key in own if not key.startswith("_")]:
        yield from of_object(f"{name}.{key}", getattr(module, key))


def choices(kind):
    if isinstance(kind, enum.EnumType):
        return [member.value for member in kind]
    parts = typing.get_args(kind)
    return parts if typing.get_origin(kind) is typing.Literal else [one for part in parts for one in choices(part)]


def of_command(path, command):
    yield f"{path} exists"
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    for parameter in command.params:
        flags = [*parameter.opts, *parameter.secondary_opts]
        for name in [f"argument {arguments.index(parameter)}"] if parameter in arguments else flags:
            yield f"{path} requires {name}" if parameter.required else f"{path} has {name}"
            yield f"{path} reads {name} from {parameter.envvar}"
            # An option that may be repeated means the same as before when it is given once.
            is_one_of_many = isinstance(parameter.default, list) and len(parameter.default) == 1
            default = parameter.default[0] if is_one_of_many else parameter.default
            yield f"{path} has {name}={getattr(default, 'value', default)}"
            yield from (f"{path} takes {name} {choice}" for choice in choices(parameter.type_descriptor.annotation))
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from of_command(f"{path} {name}", subcommand)


def facts():
    for name in MODULES:
        yield from of_module(name)
    yield from of_command("rollq", typer.main.get_command(app))
    yield from (f"rollq worker has {name}={getattr(Settings(), name)!r}" for name in Settings.__struct_fields__)
    for route in Gateway(Client(), None, 1).app.routes:
        yield from (f"the gateway serves {method} {route.path}" for method in route.methods)


if __name__ == "__main__":
    print(json.dumps(sorted(set(facts()))))
