"""Describes the public surface of the installed package, as JSON.

To pin a new release, run this on its commit:

    python -m tests.release.surface > tests/release/COMMIT/surface.json
"""

import dataclasses
import inspect
import json
import pkgutil
from importlib import import_module

import typer

from dflash.cli.app import app

EXPORTING = ("dflash", "dflash.eval", "dflash.eval.doctor", "dflash.train", "dflash.prompts")
PLAIN_VALUES = (bool, int, float, str, tuple, type(None))


def public_names():
    """Each `__all__`, and all that `dflash.config`, `dflash.bench` and the `Engine`'s own module define."""
    names = [f"{module}:{name}" for module in EXPORTING for name in import_module(module).__all__]
    bench = [f"dflash.bench.{found.name}" for found in pkgutil.iter_modules(import_module("dflash.bench").__path__)]
    for module in ("dflash.config", *bench):
        for name, value in vars(import_module(module)).items():
            defined_here = getattr(value, "__module__", None) == module or (
                module == "dflash.config" and name.isupper()
            )
            if defined_here and not name.startswith("_"):
                names.append(f"{module}:{name}")
    return [*names, "dflash.engine.engine:Engine"]


def look_up(path):
    module, name = path.split(":")
    return getattr(import_module(module), name)


def parameters(function):
    described = []
    for parameter in inspect.signature(function).parameters.values():
        entry = {"name": parameter.name, "kind": parameter.kind.name, "required": parameter.default is parameter.empty}
        if isinstance(parameter.default, PLAIN_VALUES):
            entry["default"] = repr(parameter.default)
        described.append(entry)
    return described


def describe(value):
    if inspect.isfunction(value):
        return {"parameters": parameters(value)}
    if not inspect.isclass(value):
        return {}
    own = [base for base in value.__mro__ if base.__module__.startswith("dflash")]
    names = {name for base in own for name in vars(base) if not name.startswith("_") or name == "__enter__"}
    if dataclasses.is_dataclass(value):
        names |= {field.name for field in dataclasses.fields(value)}
    members = {name: getattr(value, name, None) for name in sorted(names)}
    described = {
        "bases": [base.__name__ for base in value.__mro__[1:-1]],
        "members": {
            name: parameters(member) if inspect.isroutine(member) else None for name, member in members.items()
        },
    }
    return described if issubclass(value, Exception) else described | {"parameters": parameters(value)}


def commands():
    """Each command's flags. Without its dashes, a flag is also a config key."""
    return {
        name: sorted(flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts))
        for name, command in typer.main.get_command(app).commands.items()
    }


if __name__ == "__main__":
    surface = {"python": {path: describe(look_up(path)) for path in public_names()}, "commands": commands()}
    sections = (
        f' "{title}": {{\n' + ",\n".join(f'  "{key}": {json.dumps(entry)}' for key, entry in entries.items()) + "\n }"
        for title, entries in surface.items()
    )
    print("{\n" + ",\n".join(sections) + "\n}")
