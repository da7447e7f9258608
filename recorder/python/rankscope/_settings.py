"""What to record, and as which rank and attempt."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

# The innermost launcher comes first, since its workers inherit the outer one's variables.
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


class Settings(NamedTuple):
    """Each field comes from the variable RANKSCOPE_ plus its name in capitals."""

    trace: str
    run_id: str = ""
    level: str = ""
    steps: str = ""
    sites: str = ""
    ranks: str = ""
    row_projection_sites: str = ""
    operator_steps: str = ""
    operator_sites: str = ""
    rules: str = ""
    no_kernels: str = ""
    max_bytes: str = ""


class Identity(NamedTuple):
    rank: int
    world_size: int


def settings_from_environment() -> Settings:
    return Settings(*(os.environ.get(f"RANKSCOPE_{name.upper()}", "") for name in Settings._fields))


def identity_from_environment() -> Identity:
    for names in _RANK_VARIABLES:
        rank, size = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and size.isdecimal() and int(rank) < int(size):
            return Identity(int(rank), int(size))
    return Identity(0, 1)


def claim_attempt(settings: Settings, identity: Identity) -> int:
    """The first attempt that has this world size and lacks this rank.

    That keeps apart elastic restarts, and programs that one script runs in turn. No rank waits for
    another: a link is made together with its text, or not at all.
    """
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
    attempt = int(restarts) if restarts.isdecimal() else 0
    if not settings.run_id:
        return attempt
    claims = Path(settings.trace) / ".rankscope-attempts"
    claims.mkdir(parents=True, exist_ok=True)
    while True:
        world = claims / f"attempt{attempt}"
        try:
            with contextlib.suppress(FileExistsError):
                world.symlink_to(str(identity.world_size))
        except OSError:  # Some network file systems have no links.
            return attempt
        if world.readlink().name == str(identity.world_size):
            with contextlib.suppress(FileExistsError):
                (claims / f"attempt{attempt}.rank{identity.rank}").touch(exist_ok=False)
                return attempt
        attempt += 1
