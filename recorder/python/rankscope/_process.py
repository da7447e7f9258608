"""Whether this process records, from its start to its exit. Imports nothing heavy until then."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

from ._imports import when_imported
from ._settings import Settings, settings_from_environment

if TYPE_CHECKING:
    from ._hooks.session import Session

# Marks the helpers that a recording process starts. They record only as members of a group.
PARENT_VARIABLE = "RANKSCOPE_RECORDING_PARENT"

settings: Settings | None = None
session: Session | None = None
# This process tried to open a recording, or is one that should not.
settled = False


def attach_from_environment() -> None:
    attach(settings_from_environment())


def attach(wanted: Settings) -> None:
    """Recording starts later, at the first module call or process group."""
    global settings, settled
    settings, settled = wanted, False
    _install_once()


@functools.cache
def _install_once() -> None:
    os.register_at_fork(after_in_child=_forget_the_parent)
    when_imported("multiprocessing.process", _watch_workers)
    when_imported("torch", lambda _: importlib.import_module("rankscope._hooks.install").install())


def _forget_the_parent() -> None:
    global session, settled
    if session is not None:
        session.active = False
    session, settled = None, False


def _watch_workers(module: Any) -> None:
    """multiprocessing prints a worker's exception itself, and skips the exit handlers."""
    bootstrap = module.BaseProcess._bootstrap

    def run_recorded(worker: Any, *args: Any, **kwargs: Any) -> Any:
        run = worker.run

        def run_and_report() -> None:
            try:
                run()
            except BaseException as error:
                if session is not None:
                    sys.modules["rankscope._hooks.lifetime"].report_exception(error)
                raise

        worker.run = run_and_report
        return bootstrap(worker, *args, **kwargs)

    module.BaseProcess._bootstrap = run_recorded
