"""Opens a process's recording, and records how the process ends."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import functools
import os
import signal
import sys
import tempfile
from typing import Any, NoReturn

import torch

from .. import _process, _refusal
from .._settings import Identity, claim_attempt, identity_from_environment, identity_from_group
from .._torch_private import never_compiled
from .._writer import Writer
from .patches.frameworks import patch_optimizers
from .patches.profiler import yielding_cupti
from .session import Session
from .values import message_of
from .versions import has_cuda


def start() -> None:
    """At the first module call, optimizer step or use of the API. Launchers make none."""
    if _process.started or _process.settings is None or _process.pauses:
        return
    _process.started = True
    identity = identity_from_group()
    parent = os.environ.get(_process.PARENT_VARIABLE, "")
    helper = parent not in ("", str(os.getpid())) or torch.utils.data.get_worker_info() is not None
    if identity is not None or not helper:
        _open(identity or identity_from_environment())


never_compiled(start, nor_its_callees=True)


def on_default_group() -> None:
    """Only now may a process that `multiprocessing` started learn its rank."""
    identity = identity_from_group()
    session = _process.session
    if session is not None:
        session.collectives.forget_groups()
    if identity is None or (session is not None and (session.rank, session.world_size) == identity):
        return
    stop(None)
    _process.started = False
    start()


def _open(identity: Identity) -> None:
    settings = _process.settings
    assert settings is not None
    writer = None
    try:
        descriptor = _scratch_file()
        attempt = claim_attempt(settings, identity)
        if cuda := has_cuda():
            settings = yielding_cupti(settings)
        writer = Writer(settings, identity, attempt, descriptor, cuda)
        _dump_stacks_to(descriptor)
        _watch_the_exit()
        os.environ[_process.PARENT_VARIABLE] = str(os.getpid())
        _process.session = Session(writer, settings, identity, patch_optimizers)
        _refusal.record_death = _process.session.record_death
        for what, why in _process.omissions.items():
            _process.session.omit(what, why)
    except Exception as error:
        print(f"rankscope: rank {identity.rank} is not recorded: {error}", file=sys.stderr)
        if writer is not None:
            writer.omit("everything", message_of(error))
            writer.count_lost()
            writer.close(0)
        # `message_of` needs the library, which may be what is missing.
        _refusal.refuse_if_changed(settings, str(error))


def _scratch_file() -> int:
    """0 if there is nowhere to put one."""
    with contextlib.suppress(OSError), tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
    return 0


def _dump_stacks_to(descriptor: int) -> None:
    """faulthandler writes the Python stack, then passes the signal on to librankscope."""
    if descriptor == 0:
        return
    if not faulthandler.is_enabled():
        # Python 3.14 would add the C stack, which librankscope takes itself.
        options = {"c_stack": False} if sys.version_info >= (3, 14) else {}
        faulthandler.enable(descriptor, all_threads=True, **options)
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        faulthandler.register(signal.SIGTERM, descriptor, all_threads=True, chain=True)


@functools.cache
def _watch_the_exit() -> None:
    excepthook, exit_at_once = sys.excepthook, os._exit

    def report_and_print(kind: type[BaseException], error: BaseException, stack: Any) -> None:
        if _process.session is not None:
            _process.session.record_death(error)
        excepthook(kind, error, stack)

    def close_and_exit(status: int) -> NoReturn:
        if (session := _process.session) is not None:
            session.finish(complete=status == 0)
            session.writer.close(status & 0xFF)
        exit_at_once(status)

    def before_exit() -> None:
        if (session := _process.session) is None:
            return
        # Set also where the job has replaced the hook.
        if not hasattr(sys, "ps1") and (error := getattr(sys, "last_value", None)) is not None:
            session.record_death(error)
        # librankscope closes the trace itself, once the exit code is known.
        session.finish(complete=True)

    sys.excepthook, os._exit = report_and_print, close_and_exit
    atexit.register(before_exit)


def stop(error: BaseException | None) -> None:
    session = _process.session
    if session is None:
        return
    if error is not None:
        session.record_death(error)
    session.finish(complete=True)
    session.writer.close(int(session.dead))
    _process.session = _refusal.record_death = None
