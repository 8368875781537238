"""The `phonoprint` command. Command modules import the library only when they run."""

import gc
import logging
import os
import sys
from importlib import import_module

import typer

from phonoprint.errors import PhonoprintError
from phonoprint.progress import show_progress

# Command name: module in this package, and a function or a `typer.Typer` group in it.
_COMMANDS: dict[str, tuple[str, str]] = {
    "demo": ("service", "demo"),
    "train": ("offline", "train"),
    "adapt": ("adapt", "adapt"),
    "score": ("offline", "score"),
    "confidence": ("offline", "confidence"),
    "evaluate": ("evaluate", "evaluate"),
    "experiments": ("evaluate", "experiments"),
    "explain": ("explain", "explain_words"),
    "rules": ("explain", "print_rules"),
    "compare": ("explain", "compare_methods"),
    "enroll": ("enroll", "enroll"),
    "serve": ("service", "serve"),
    "replay": ("service", "replay"),
    "tail": ("service", "tail"),
    "speakers": ("speakers", "speakers_app"),
    "watchlist": ("speakers", "watchlist_app"),
    "audit": ("speakers", "print_audit_log"),
    "model": ("models", "app"),
    "doctor": ("doctor", "run_doctor"),
    "schema": ("schema", "schema"),
    "rejects": ("rejects", "app"),
    "repartition": ("service", "repartition"),
    "import": ("importing", "import_files"),
    "listen": ("listen", "listen"),
    "simulate": ("importing", "simulate"),
}


def _build_app() -> typer.Typer:
    app = typer.Typer(
        help="Verify callers and score their words from recognizer output.",
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )
    app.callback()(lambda: None)
    for name, (module, attribute) in _COMMANDS.items():
        command = getattr(import_module(f"{__name__}.{module}"), attribute)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name, no_args_is_help=True)
        else:
            app.command(name)(command)
    return app


def main() -> None:
    """Run the command line. An expected error is printed as one line, with a nonzero status."""
    logging.basicConfig(format="%(levelname)s: %(message)s")
    logging.getLogger("phonoprint").setLevel(logging.INFO)
    logging.getLogger("pika").setLevel(logging.CRITICAL)
    show_progress()
    gc.set_threshold(200_000)  # imports and parsing allocate many objects, few of them garbage
    try:
        _build_app()()
    except PhonoprintError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(os.EX_IOERR)
    finally:
        gc.freeze()  # skips the garbage collection of Numba's many objects at exit
