"""The back end that SDPA or TransformerEngine chooses, and why it refuses the others."""

from __future__ import annotations

import contextlib
import ctypes
import logging
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from .. import _abi as abi
from .._writer import array, attributes_of, encode, make
from ..layout import Value
from .context import Context
from .values import is_readable, plain
from .versions import version_of

Refusals = Mapping[str, Sequence[str]]

# By the number that PyTorch gives them.
_SDPA_NAMES = {0: "math", 1: "flash", 2: "efficient", 3: "cudnn", 4: "overrideable"}
_SWITCHES = {"flash": "flash", "cudnn": "cudnn", "efficient": "mem_efficient", "math": "math"}
_TE_SWITCHES = {
    "FlashAttention": "NVTE_FLASH_ATTN",
    "FusedAttention": "NVTE_FUSED_ATTN",
    "UnfusedDotProductAttention": "NVTE_UNFUSED_ATTN",
}


def _decision(
    requested: str, chosen: str, refusals: Refusals, problem: Mapping[str, Value]
) -> abi.Decision:
    candidates = [
        make(
            abi.Candidate,
            name=encode(name),
            refusals=array(ctypes.c_char_p, [encode(reason) for reason in reasons]),
            refusal_count=len(reasons),
        )
        for name, reasons in refusals.items()
    ]
    return make(
        abi.Decision,
        subject=b"attention",
        requested=encode(requested),
        chosen=encode(chosen),
        candidates=array(abi.Candidate, candidates),
        candidate_count=len(candidates),
        attributes=attributes_of(problem),
        attribute_count=len(problem),
    )


def _cpu_flash_refusals(query: Any, key: Any, value: Any, mask: Any, dropout: float) -> list[str]:
    """PyTorch says why only for CUDA."""
    tensors = (query, key, value)
    reasons = {
        f"dropout is {dropout:g}, and the CPU kernel has none": dropout > 0,
        "query, key and value must have 4 dimensions": any(t.ndim != 4 for t in tensors),
        "their head sizes differ": len({t.shape[-1] for t in tensors}) > 1,
        "their batch sizes differ": len({t.shape[0] for t in tensors}) > 1,
        "their last dimension is not contiguous": any(t.stride(-1) != 1 for t in tensors),
        "the mask requires a gradient": mask is not None and mask.requires_grad,
        "the mask must have 2 or 4 dimensions": mask is not None and mask.ndim not in (2, 4),
    }
    return [reason for reason, holds in reasons.items() if holds]


def _cuda_refusals(name: str, arguments: Sequence[Any]) -> list[str]:
    cuda = torch.backends.cuda
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        getattr(cuda, f"can_use_{name}_attention")(cuda.SDPAParams(*arguments), debug=True)
    return [str(warning.message).partition(" (Triggered")[0] for warning in said]


class Attention:
    def __init__(self, context: Context):
        self._context = context
        self._known: dict[Any, abi.Decision] = {}

    def on_sdpa(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        given = [*args, *(None, 0.0, False)[len(args) - 3 :]]
        tensors = [plain(tensor) for tensor in given[:4]]
        if self._context.step_scope == 0 or not all(t is None or is_readable(t) for t in tensors):
            return
        arguments = [*tensors, *given[4:], bool(kwargs.get("enable_gqa"))]
        names = [name for name in _SWITCHES if tensors[0].is_cuda or name in ("flash", "math")]
        allowed = [
            n for n in names if getattr(torch.backends.cuda, f"{_SWITCHES[n]}_sdp_enabled")()
        ]
        shapes = [t is None or (t.shape, t.stride(), t.dtype, t.requires_grad) for t in tensors]
        key = (*shapes, *arguments[4:], *allowed, tensors[0].device, self._context.grad_enabled)
        if key not in self._known:
            if len(self._known) > 1024:
                self._known.clear()
            self._known[key] = self._ask_sdpa(arguments, names, allowed)
        self._context.writer.decision(self._context.here(), self._known[key])

    def _ask_sdpa(self, arguments: list[Any], names: list[str], allowed: list[str]) -> abi.Decision:
        query, key, value, mask, dropout, causal, grouped = arguments
        refusals: dict[str, list[str]] = {}
        with torch.set_grad_enabled(self._context.grad_enabled):
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    choice = torch._fused_sdp_choice(*arguments[:6], enable_gqa=grouped)
                chosen = _SDPA_NAMES.get(choice, "")
            except RuntimeError:
                chosen = ""
            for name in names:
                refusals[name] = [] if name in allowed else ["it is switched off"]
                if name not in (chosen, "math") and query.is_cuda:
                    refusals[name] = _cuda_refusals(name, arguments) or refusals[name]
                elif name not in (chosen, "math"):
                    refusals[name] += _cpu_flash_refusals(query, key, value, mask, dropout)
                    refusals[name] = refusals[name] or ["PyTorch refuses these shapes or dtypes"]
        problem: dict[str, Value] = {
            "dtype": str(query.dtype).removeprefix("torch."),
            "query": "x".join(map(str, query.shape)),
            "key": "x".join(map(str, key.shape)),
            "mask": "causal" if causal else "none" if mask is None else "explicit",
            "dropout": float(dropout),
        }
        requested = allowed[0] if len(allowed) == 1 else ""
        # One fused kernel in place of another is no fallback.
        if chosen not in ("", "math"):
            refusals = {chosen: [], **refusals}
        return _decision(requested, chosen, refusals, problem)

    def on_transformer_engine(self, parameters: Any, lines: Sequence[str]) -> None:
        refusals: dict[str, list[str]] = {name: [] for name in _TE_SWITCHES}
        chosen = None
        for line in lines:
            words = line.split()
            if line.startswith("Selected backend = "):
                chosen = words[3] if words[3] in refusals else ""
            elif line.startswith("Disabling "):
                named = [name for name in refusals if name in words[1:4]] or list(refusals)
                for name in named:
                    refusals[name].append(line)
        if chosen is None:
            self._context.left_out("the back end of this version of TransformerEngine")
            return
        if chosen != "FlashAttention" and not refusals["FlashAttention"]:
            version = version_of("flash-attn")
            refusals["FlashAttention"].append(
                f"flash-attn {version} is installed, and TransformerEngine did not accept it"
                if version
                else "flash-attn is not installed for this Python"
            )
        if chosen in ("FlashAttention", "FusedAttention"):
            refusals = {chosen: [], **refusals}
            refusals[chosen] = []
        allowed = [name for name, switch in _TE_SWITCHES.items() if os.environ.get(switch) != "0"]
        problem: dict[str, Value] = {
            key: value if isinstance(value, int | float | str) else str(value)
            for key, value in getattr(parameters, "__dict__", {}).items()
            if isinstance(value, int | float | str | tuple | torch.dtype)
        }
        decision = _decision(allowed[0] if len(allowed) == 1 else "", chosen, refusals, problem)
        self._context.writer.decision(self._context.here(), decision)


@contextlib.contextmanager
def overheard(logger_name: str) -> Iterator[list[str]]:
    """A logger's debug lines. Its level stays as it is, so the job prints nothing more."""
    logger: Any = logging.getLogger(logger_name)
    debug = logger.debug
    lines: list[str] = []

    def overhear(message: object, *args: Any, **kwargs: Any) -> None:
        with contextlib.suppress(TypeError, ValueError):
            lines.append(str(message) % args if args else str(message))
        debug(message, *args, **kwargs)

    logger.debug = overhear
    try:
        yield lines
    finally:
        del logger.debug
