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
import traceback
from typing import Any, NoReturn

import torch

from .. import _abi as abi
from .. import _process
from .._settings import Identity, claim_attempt, identity_from_environment
from .._writer import Writer
from .session import Session
from .values import message_of

_PLUMBING = ("_call_impl", "_wrapped_call_impl")
_MOST_FRAMES = 64
# How gloo, NCCL and the store report that another rank has gone.
_PEER_FAILURES = ("closed by peer", "reset by peer", "remote process exited", "ncclremoteerror")


def _group_identity() -> Identity | None:
    dist = torch.distributed
    if dist.is_available() and dist.is_initialized():
        return Identity(dist.get_rank(), dist.get_world_size())
    return None


def start() -> None:
    """At the first module call, optimizer step or use of the API. Launchers make none."""
    if _process.settled or _process.settings is None:
        return
    _process.settled = True
    identity = _group_identity()
    parent = os.environ.get(_process.PARENT_VARIABLE, "")
    helper = parent not in ("", str(os.getpid())) or torch.utils.data.get_worker_info() is not None
    if identity is not None or not helper:
        _open(identity or identity_from_environment())


def on_default_group() -> None:
    """Only now may a process that `multiprocessing` started learn its rank."""
    identity = _group_identity()
    session = _process.session
    if session is not None:
        session.collectives.forget_groups()
    if identity is None or (session is not None and session.identity == identity):
        return
    stop(None)
    _process.settled = False
    start()


def _open(identity: Identity) -> None:
    settings = _process.settings
    assert settings is not None
    writer = None
    try:
        descriptor = _scratch_file()
        attempt = claim_attempt(settings, identity)
        writer = Writer(settings, identity, attempt, descriptor, _has_cuda())
        _dump_stacks_to(descriptor)
        _watch_the_exit()
        os.environ[_process.PARENT_VARIABLE] = str(os.getpid())
        _process.session = Session(writer, settings, identity)
    except Exception as error:
        print(f"rankscope: rank {identity.rank} is not recorded: {error}", file=sys.stderr)
        if writer is not None:
            writer.count_lost()
            writer.close(0)


def _has_cuda() -> bool:
    """`is_available` would start the driver, which a process that later forks must not do."""
    return torch.version.cuda is not None and torch.cuda.device_count() > 0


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
        faulthandler.enable(descriptor, all_threads=False)
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        faulthandler.register(signal.SIGTERM, descriptor, all_threads=False, chain=True)


@functools.cache
def _watch_the_exit() -> None:
    excepthook, exit_at_once = sys.excepthook, os._exit

    def report_and_print(kind: type[BaseException], error: BaseException, stack: Any) -> None:
        report_exception(error)
        excepthook(kind, error, stack)

    def close_and_exit(status: int) -> NoReturn:
        if (session := _process.session) is not None:
            _finish(session, complete=status == 0)
            session.context.writer.close(status & 0xFF)
        exit_at_once(status)

    def before_exit() -> None:
        # Set also where the job has replaced the hook.
        if not hasattr(sys, "ps1") and (error := getattr(sys, "last_value", None)) is not None:
            report_exception(error)
        # librankscope closes the trace itself, once the exit code is known.
        if _process.session is not None:
            _finish(_process.session, complete=True)

    sys.excepthook, os._exit = report_and_print, close_and_exit
    atexit.register(before_exit)


def _finish(session: Session, complete: bool) -> None:
    session.switch_operators(False)
    session.run(session.describe_cuda)
    if complete and not session.dead:
        session.run(session.steps.end)
    session.run(session.context.readbacks.finish)
    session.collectives.stop()
    session.active = False


def stop(error: BaseException | None) -> None:
    session = _process.session
    if session is None:
        return
    if error is not None:
        report_exception(error)
    _finish(session, complete=True)
    session.context.writer.close(int(session.dead))
    _process.session = None


def _kind_of(error: BaseException) -> int:
    text = str(error).lower()
    if isinstance(error, MemoryError) or "out of memory" in text or "can't allocate memory" in text:
        return abi.OUT_OF_MEMORY
    peer = isinstance(error, RuntimeError) and any(mark in text for mark in _PEER_FAILURES)
    return abi.PEER_FAILURE if peer else abi.EXCEPTION


def report_exception(error: BaseException) -> None:
    session = _process.session
    if isinstance(error, SystemExit):
        # torch.multiprocessing.spawn catches a worker's exception, and then exits.
        if not error.code or error.__context__ is None:
            return
        error = error.__context__
    if session is None or session.dead:
        return
    session.dead = True
    session.run(session.poll)
    session.run(session.describe_cuda)
    stack = [
        (frame.f_code.co_name, frame.f_code.co_filename, line or 0)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_code.co_name not in _PLUMBING
        and not frame.f_globals.get("__name__", "").startswith("rankscope.")
    ][::-1][:_MOST_FRAMES]
    context = session.context
    if isinstance(error, KeyboardInterrupt):
        context.writer.death(context.here(), 0, "KeyboardInterrupt", stack, signal.SIGINT)
    else:
        context.writer.death(context.here(), _kind_of(error), message_of(error), stack)
