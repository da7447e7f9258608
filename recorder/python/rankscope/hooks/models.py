"""Gives each module of the job a site, and each parameter a name."""

import gc
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._abi import encode
from .._torch_private import children_of, own_buffers, own_parameters
from ..layout import OperationClass
from . import devices
from .classes import Classifier, is_biased_linear, is_scripted
from .context import Context
from .references import Reference

Sites = list[tuple[torch.nn.Module, str]]


class Weight:
    """A parameter, reached through its module, since FSDP and `to` may put another in its place."""

    def __init__(self, module: Any, attribute: str, site: str, name: str, kind: OperationClass):
        self.module = weakref.ref(module)
        self._attribute = attribute
        self.site = encode(site)
        self.name = name
        self.operation_class = kind
        self.hooked: list[Reference] = []
        self.id = 0
        self.recorded_in = -2
        self.recorded: Callable[[], Any] = lambda: None  # The parameter that was recorded last.
        self.version = 0  # Which that had then.
        self.other_names: set[str] = set()  # Those that are tied to it.
        self.is_left_out: bool | None = None  # No optimizer holds it.
        self.begin_step()

    def begin_step(self) -> None:
        self.terms: list[int] = []
        self.only_term: tuple[int, int] | None = None  # Its address and version.
        self.gradient: int | None = None
        self.received = 0
        self.updated = False

    def add_use(self, module: Any, attribute: str, site: str) -> None:
        if (module, attribute) != (self.module(), self._attribute):
            self.other_names.add(f"{site or 'model'}.{attribute}")

    def current(self) -> Any:
        module = self.module()
        return None if module is None else own_parameters(module).get(self._attribute)


class ModuleInfo:
    """What stays the same between the calls of a module."""

    def __init__(
        self,
        module: torch.nn.Module,
        site: str,
        stage: int = 0,
        classifier: Classifier | None = None,
    ):
        self.site = site
        self.stage = stage  # Of a pipeline, among those of this rank.
        self.label = encode(site or "model")
        self.kind = encode(type(module).__name__)
        self.leaf = not any(child is not None for child in children_of(module).values())
        self.operation_class = (classifier or Classifier()).class_of(module)
        self.weights: dict[str, Weight] = {}
        self.argument_names = _argument_names(module)


def _argument_names(module: torch.nn.Module) -> tuple[str, ...]:
    # A scripted module's class raises if it is asked for `forward`.
    forward = inspect.getattr_static(type(module), "forward")
    code = getattr(inspect.unwrap(forward), "__code__", None)
    return () if code is None else tuple(code.co_varnames[1 : code.co_argcount])


def _instances(kind: type) -> Iterator[Any]:
    # isinstance would wake lazy proxies.
    return (item for item in gc.get_objects() if issubclass(type(item), kind))


def _all_modules() -> Iterator[Any]:
    """Without those whose `__init__` has not set up their dictionaries."""
    attributes = vars(torch.nn.Module()).keys()
    return (module for module in _instances(torch.nn.Module) if attributes <= vars(module).keys())


def _outermost(module: torch.nn.Module) -> Any:
    """A script may call a model's parts, or its `forward`, and never the model itself."""
    parents: dict[int, list[Any]] = {}
    for parent in _all_modules():
        for child in children_of(parent).values():
            parents.setdefault(id(child), []).append(parent)
    passed = {id(module)}
    while above := [parent for parent in parents.get(id(module), []) if id(parent) not in passed]:
        module = max(above, key=lambda parent: sum(1 for _ in parent.modules()))
        passed.add(id(module))
    return module


def all_optimizers() -> list[torch.optim.Optimizer]:
    return list(_instances(torch.optim.Optimizer))


def has_optimizer() -> bool:
    return any(True for _ in _instances(torch.optim.Optimizer))


def owner_of(parameter: torch.Tensor) -> Any:
    for module in _all_modules():
        if any(own is parameter for own in own_parameters(module).values()):
            return module
    return None


class Models:
    def __init__(self, context: Context, on_model: Callable[[], None]):
        self._layouts = context.layouts
        self._omit = context.omit
        self._open_device = context.writer.open_device
        self._on_model = on_model
        self.known: dict[int, ModuleInfo] = {}
        self.weights: list[Weight] = []
        self.with_buffers: list[tuple[weakref.ref[Any], bytes]] = []  # Modules, and their sites.
        self.roots: weakref.WeakSet[Any] = weakref.WeakSet()
        self._prefixes: list[str] = []
        self._later_stages = 0

    def adopt(self, module: torch.nn.Module) -> list[Weight]:
        """Names the model that an unknown module belongs to. Returns its new weights."""
        self.weights = [weight for weight in self.weights if weight.current() is not None]
        owned = {id(weight.current()): weight for weight in self.weights}
        fresh = [p for p in module.parameters() if id(p) not in owned]
        # `model[:2]` makes a new container at each call.
        if not fresh and isinstance(module, torch.nn.Sequential):
            return []
        root = _outermost(module) if fresh else module
        self.roots.add(root)
        self._on_model()
        # Under a filter, the first tensor may come while a kernel waits for a peer.
        for index, stream in devices.gpus_of(fresh):
            self._open_device(index, stream)
        layout = self._layouts.choose(root)
        sites, parameters = layout.add_model(root)
        named = [entry for entry in parameters if id(entry[0]) not in owned]
        prefix = self._prefix_for(sites, named, layout.continues_model(root))
        continues = bool(named) and layout.continues_model(root)
        self._later_stages += continues
        stage, classifier = self._later_stages * continues, Classifier()
        for member, site in sites:
            if is_scripted(member) and children_of(member):
                self._omit("the modules inside TorchScript's modules")
            if id(member) not in self.known:
                whole = ".".join(filter(None, (prefix, site)))
                self.known[id(member)] = ModuleInfo(member, whole, stage, classifier)
                finalizer: Any = weakref.finalize(member, self.known.pop, id(member), None)
                finalizer.atexit = False
                if own_buffers(member):
                    self.with_buffers.append((weakref.ref(member), self.known[id(member)].label))
        self._find_key_projections(sites)
        names = {id(parameter): (site, name) for parameter, site, name in named}
        added = []
        for member, _ in sites:
            known = self.known[id(member)]
            for attribute, parameter in own_parameters(member).items():
                if id(parameter) not in owned and id(parameter) in names:
                    site, name = names[id(parameter)]
                    site = ".".join(filter(None, (prefix, site))) or "model"
                    added.append(Weight(member, attribute, site, name, known.operation_class))
                    owned[id(parameter)] = added[-1]
                if id(parameter) in owned:
                    known.weights[attribute] = owned[id(parameter)]
                    known.weights[attribute].add_use(member, attribute, known.site)
        self._see_through_wrappers(sites)
        self.weights += added
        return added

    def _prefix_for(self, sites: Sites, named: list[Any], continues: bool) -> str:
        if not self._prefixes:
            self._prefixes.append("")
            return ""
        wrapped = next((self.known[id(m)] for m, site in sites if id(m) in self.known), None)
        if wrapped is not None and not named:
            return wrapped.site if wrapped.site in self._prefixes else ""
        if continues:
            return ""
        self._prefixes.append(f"model{len(self._prefixes) + 1}")
        return self._prefixes[-1]

    def _find_key_projections(self, sites: Sites) -> None:
        for member, _ in sites:
            if self.known[id(member)].operation_class == OperationClass.ATTENTION:
                for child in filter(is_biased_linear, member.children()):
                    self.known[id(child)].operation_class = OperationClass.KEY_PROJECTION

    def _see_through_wrappers(self, sites: Sites) -> None:
        innermost = {site: self.known[id(member)] for member, site in sites}
        for member, site in sites:
            known, wrapped = self.known[id(member)], innermost[site]
            known.kind, known.argument_names = wrapped.kind, wrapped.argument_names
            known.operation_class = wrapped.operation_class
