"""The `dflash` command. Exit codes: 0 fine, 1 a check failed, 2 bad input, 3 an internal error."""

import io
import os
import pkgutil
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

from dflash import __version__
from dflash.cli import commands
from dflash.cli.script import exit_with
from dflash.errors import DFlashError

_CLOSED_PIPE = 141  # what a shell reports for SIGPIPE
# The install for `--base-url` leaves these out.
_FOR_MODELS = ("torch", "transformers", "accelerate", "safetensors", "huggingface_hub", "psutil")

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for _module in pkgutil.iter_modules(commands.__path__):
    import_module(f"{commands.__name__}.{_module.name}").COMMAND.register(app)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"dflash-engine {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """DFlash speculative decoding: generate text, and measure acceptance and speed."""


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model can write characters that the terminal's encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            app(arguments, prog_name="dflash")
        finally:
            _flush_stdout()
    except SystemExit as stop:
        if isinstance(stop.__context__, BrokenPipeError):  # typer gives it the code of a failed check
            sys.exit(_CLOSED_PIPE)
        if isinstance(stop.__context__, typer.Abort):  # and it makes this of an EOFError, with the same code
            exit_with(stop.__context__)
        raise
    except BrokenPipeError:
        sys.exit(_CLOSED_PIPE)
    except OSError as error:
        exit_with(DFlashError(f"{error.filename}: {error.strerror}" if error.filename else error.strerror or error))
    except ModuleNotFoundError as error:
        if error.name in _FOR_MODELS:
            advice = "install dflash-engine with its dependencies, or measure a server with --base-url"
            exit_with(DFlashError(f"running a model needs {error.name}: {advice}"))
        exit_with(error)
    except Exception as error:
        exit_with(error)


def _flush_stdout() -> None:
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python tries again as it exits
        raise
