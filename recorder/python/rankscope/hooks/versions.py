"""Packages and devices as this process sees them, which another environment's list may not."""

import platform
from collections.abc import Iterable

import torch

from .._imports import installed_version
from ..layout import Value


def libraries(packages: Iterable[str]) -> dict[str, Value]:
    found = {package: installed_version(package) for package in sorted(packages)}
    found |= {"python": platform.python_version(), "torch": str(torch.__version__)}
    found["cuda"] = torch.version.cuda
    return {name: version for name, version in found.items() if version}


def cuda_libraries() -> dict[str, Value]:
    """Only once the job has initialised CUDA, since asking would do so."""
    found: dict[str, Value] = {}
    if number := torch.backends.cudnn.version():
        major, rest = divmod(number, 10_000 if number >= 90_000 else 1000)
        found["cudnn"] = f"{major}.{rest // 100}.{rest % 100}"
    if torch.distributed.is_available() and torch.distributed.is_nccl_available():
        found["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return found


def cuda_device() -> dict[str, Value]:
    device = torch.cuda.get_device_properties(torch.cuda.current_device())
    return {"gpu": device.name, "sm": device.major * 10 + device.minor}
