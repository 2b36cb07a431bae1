"""Makes a typer command of a function and a list of flags, and merges those flags with `--config`."""

import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from dflash.cli.config_file import read_config
from dflash.cli.flags import PATH, SWITCH, Flag
from dflash.cli.ranks import OUTPUTS, run_on_ranks
from dflash.errors import OptionError
from dflash.parallel.environment import launched_ranks
from dflash.suggestions import meant

Given = dict[str, Any]
"""The arguments, and the flags that were set. A flag that was not set has no key, so the defaults stay in one place."""

_CONFIG = Flag("config", PATH, "A YAML file with these flags as keys, in underscores. Flags win over it.")


@dataclass(frozen=True)
class Command:
    """`run` gives the command its name and its help, and returns the exit code, or None for 0."""

    run: Callable[[Given], int | None]
    flags: Sequence[Flag]
    arguments: dict[str, str] = field(default_factory=dict)  # name: help
    on_ranks: bool = True  # under `torchrun`, see `run_on_ranks`; False for one that has no ranks, or its own
    passed_over: Sequence[Flag] = ()  # a config file may hold these, for the other commands that read it

    def register(self, app: typer.Typer) -> None:
        def callback(**typed: Any) -> None:
            def run(writes: bool = True) -> int:
                given = self._merge(typed)
                return self.run({key: given[key] for key in given if writes or key not in OUTPUTS}) or 0

            raise typer.Exit(run_on_ranks(run) if self.on_ranks and launched_ranks() > 1 else run())

        parameters = [
            _parameter(name, Annotated[str, typer.Argument(help=text)], inspect.Parameter.empty)
            for name, text in self.arguments.items()
        ]
        for flag in (*self.flags, _CONFIG):
            parameters += _options(flag)
        callback.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        callback.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        app.command(self.run.__name__, cls=_CarefulCommand, help=inspect.getdoc(self.run))(callback)

    def _merge(self, typed: dict[str, Any]) -> Given:
        given, config = {}, None
        if typed["config"] is not None:
            config = _CONFIG.parse([typed["config"]], _CONFIG.name)
            given = read_config(config, (*self.flags, *self.passed_over))
        for flag in self.flags:
            value = typed[flag.key]
            if flag.none_help and typed[f"no_{flag.key}"]:
                if value is not None and flag.parse([value], flag.name) is not None:
                    raise OptionError(f"{flag.name} and {flag.negated_name} contradict each other")
                given[flag.key] = None
            elif isinstance(value, bool):
                given[flag.key] = value
            elif value is not None and value != []:
                given[flag.key] = flag.parse(value if flag.many else [value], flag.name)
        for key in OUTPUTS:
            if (
                config
                and config.is_file()
                and key in given
                and os.path.realpath(given[key]) == os.path.realpath(config)
            ):
                raise OptionError(f"--{key} would overwrite {config}, which is also --config")
        return given | {name: typed[name] for name in self.arguments}


class _CarefulCommand(TyperCommand):
    """Replaces typer's suggestion for an unknown flag, which offers `--max-tokens` for `--min-tokens`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except Exception as raised:
            error: Any = raised
            if hasattr(error, "possibilities"):  # `NoSuchOption`, whose module varies with typer's version
                flags = [name for one in self.get_params(ctx) for name in (*one.opts, *one.secondary_opts)]
                other = meant(error.option_name, [name for name in flags if name.startswith("--")])
                advice = f"Did you mean {other}?" if other else f"It is not supported by `{ctx.command_path}`."
                error.message, error.possibilities = f"{error.message.removesuffix('.')}. {advice}", None
            raise


def _parameter(name: str, annotation: Any, default: Any = None) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _options(flag: Flag) -> list[inspect.Parameter]:
    if flag.kind is SWITCH:
        option = typer.Option(f"{flag.name}/{flag.negated_name}", help=flag.help, show_default=False)
        return [_parameter(flag.key, Annotated[bool | None, option])]
    option = typer.Option(flag.name, help=flag.help, metavar=flag.kind.metavar, show_default=False)
    own = _parameter(flag.key, Annotated[list[str] | None, option] if flag.many else Annotated[str | None, option])
    if not flag.none_help:
        return [own]
    switch = typer.Option(flag.negated_name, help=flag.none_help, show_default=False)
    return [own, _parameter(f"no_{flag.key}", Annotated[bool, switch], False)]
