"""Packages and devices as this process sees them, which another environment's list may not."""

from __future__ import annotations

import importlib.metadata
import platform

import torch

from ..layout import Value

_PACKAGES = (
    *("accelerate", "apex", "deepspeed", "flash-attn", "flash-attn-3", "megatron-core", "ms-swift"),
    *("numpy", "transformer-engine", "transformers", "triton"),
)


def version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def libraries() -> dict[str, Value]:
    found = {package: version_of(package) for package in _PACKAGES}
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
