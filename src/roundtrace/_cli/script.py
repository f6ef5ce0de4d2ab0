"""`roundtrace run`: traces an unedited program as one run."""

import argparse
import os
import runpy
import sys
import traceback
from functools import partial
from pathlib import Path

from roundtrace._api.run import defaults, run
from roundtrace._api.setup import setup
from roundtrace._base.budget import Budget
from roundtrace._base.options import RepeatGuard
from roundtrace._export.router import router
from roundtrace._runtime.context import claim_every_thread
from roundtrace._runtime.run_return import end_run


class ExitStatus(Exception):  # noqa: N818 - it is a span's `error.type`
    """The program exited with a status other than 0."""


def _execute(target: str, *, is_module: bool) -> None:
    if is_module:
        sys.path[0] = os.getcwd()
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = str(Path(target).resolve().parent)
        runpy.run_path(target, run_name="__main__")


def _print_as_python_would(error: Exception) -> None:
    """The frames of this command are no part of the program."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy", "pkgutil"):
        frames = frames.tb_next
    if frames is None and isinstance(error, ImportError):
        traceback.print_exception(error.with_traceback(None), chain=False)
    else:
        sys.excepthook(type(error), error.with_traceback(frames), frames)


def run_script(arguments: argparse.Namespace) -> int:
    """Gives the exit status, unless the program exits by itself."""
    target, *_ = sys.argv[:] = arguments.program
    setup(console=arguments.console or None)
    name = arguments.name or (target if arguments.module else Path(target).stem or "program")
    # These reach the program's own decorated agents too.
    block = defaults(
        capture_content=arguments.content or None,
        max_tool_rounds=arguments.max_tool_rounds,
        repeats=RepeatGuard() if arguments.repeats else None,
    )
    whole = run(name, budget=Budget(cost=arguments.max_cost) if arguments.max_cost else None)
    # Neither block is left here, as the program's threads and exit handlers go on after it returns.
    block.__enter__()
    whole.__enter__()
    claim_every_thread()
    failure: BaseException | None = None
    try:
        _execute(target, is_module=arguments.module)
    except SystemExit as leaving:
        failure = ExitStatus(leaving.code) if leaving.code else None
        raise
    except BaseException as error:
        failure = error
        if not isinstance(error, Exception):
            raise
        _print_as_python_would(error)
    finally:
        router.before_exit[:0] = [
            partial(end_run, whole._state, failure),
            partial(block.__exit__, None, None, None),
        ]
    return 1 if failure else 0
