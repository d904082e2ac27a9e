"""Finding a part of an objective by name, import path or entry point, and checking it."""

import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping
from functools import partial
from importlib.metadata import entry_points
from typing import Any, ClassVar, Generic, TypeVar

from ..spelling import did_you_mean


class Part:
    """One mathematical object in an objective. `label` is the name and parameters that it was built with."""

    formula: ClassVar[str] = ""
    label: str = ""

    def check(self) -> None:
        """Raise ValueError, with the point of failure, unless the theory's conditions hold."""

    def __str__(self) -> str:
        return self.label or type(self).__name__


PartT = TypeVar("PartT", bound=Part)
Spec = Callable[..., Any] | str


class Registry(Generic[PartT]):
    """The known parts of one kind. An entry is a subclass of `kind`, or a plain function for `wrap`."""

    def __init__(self, kind: type[PartT], wrap: Callable[[Any], PartT], entry_point_group: str) -> None:
        self.kind = kind
        self.wrap = wrap
        self.entry_point_group = entry_point_group
        self.entries: dict[str, Callable[..., Any]] = {}

    def register(self, target: Spec | None = None, *, name: str | None = None) -> Any:
        """Decorator, bare or with a name. It returns what it decorates, unchanged."""
        if not callable(target):
            return partial(self.register, name=target or name)
        name = name or target.__name__
        # The same definition may come again, as when a notebook cell is run twice.
        if name in self.entries and name_of(self.entries[name]) != name_of(target):
            raise ValueError(f"The name {name!r} is taken by {name_of(self.entries[name])}. Choose another.")
        self.entries[name] = target
        return target

    def formulas(self) -> dict[str, str]:
        installed = {point.name: f"from {point.value}" for point in entry_points(group=self.entry_point_group)}
        return installed | {name: self._formula(entry) for name, entry in self.entries.items()}

    def build(
        self,
        key: str,
        spec: Spec,
        parameters: Mapping[str, Any] | None = None,
        check: Callable[[PartT], None] = lambda part: part.check(),
    ) -> PartT:
        """The part that the config field `key` asks for, once it has passed `check`."""
        entry = self._find(key, spec) if isinstance(spec, str) else spec
        if not callable(entry):
            raise ValueError(f"`{key}` takes a name or a function, not {entry!r}.")
        values = self._resolve_parameters(key, entry, parameters or {})
        name = spec if isinstance(spec, str) else getattr(entry, "__name__", None) or name_of(entry)
        label = f"{name}({_listed(values)})" if values else name
        try:
            if isinstance(entry, self.kind):
                part = entry
            else:
                part = entry(**values) if self._is_class(entry) else self.wrap(partial(entry, **values))
            part.label = part.label or label
            check(part)
        except ValueError as error:
            raise ValueError(f"`{key}` {label} is refused, because {error}.") from None
        return part

    def _find(self, key: str, name: str) -> Any:
        if name in self.entries:
            return self.entries[name]
        installed = entry_points(group=self.entry_point_group)
        if name in installed.names:
            return installed[name].load()
        if "." in name or ":" in name:
            return _import_function(key, name)
        known = [*self.entries, *installed.names]
        raise ValueError(
            f"Unknown `{key}` {name!r}.{did_you_mean(name, known)} Choose from: {', '.join(known)}; "
            "or give your own function's import path."
        )

    def _is_class(self, entry: Any) -> bool:
        return isinstance(entry, type) and issubclass(entry, self.kind)

    def _parameters(self, entry: Callable[..., Any]) -> dict[str, Any]:
        """Each parameter's default. A function's first parameter is its variable, and is left out."""
        if isinstance(entry, self.kind) or inspect.isbuiltin(entry):
            return {}
        signature = inspect.signature(entry.forward if hasattr(entry, "forward") else entry)
        found = list(signature.parameters.values())[0 if self._is_class(entry) else 1 :]
        return {p.name: p.default for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}

    def _resolve_parameters(self, key: str, entry: Callable[..., Any], given: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(given, Mapping):
            raise ValueError(f"`{key}_kwargs` must map parameter names to values, not be {given!r}.")
        values = self._parameters(entry)
        for name, value in given.items():
            if name not in values:
                takes = ", ".join(values) or "none"
                raise ValueError(
                    f"`{key}_kwargs` has no parameter {name!r}.{did_you_mean(name, values)} It takes: {takes}."
                )
            # Text could make an imported function open or run something, so a function gets numbers only.
            wants_number = isinstance(values[name], int | float) or not self._is_class(entry)
            if wants_number and isinstance(value, str | list | dict | None):
                try:
                    value = float(value)  # type: ignore[arg-type]  # YAML reads 1e-3 as text
                except (TypeError, ValueError):
                    raise ValueError(f"`{key}_kwargs` needs a number for {name!r}, not {value!r}.") from None
            values[name] = value
        if missing := [name for name, value in values.items() if value is inspect.Parameter.empty]:
            raise ValueError(f"`{key}_kwargs` needs a value for: {', '.join(missing)}.")
        return values

    def _formula(self, entry: Any) -> str:
        text = entry.formula if self._is_class(entry) else (inspect.getdoc(entry) or "").partition("\n")[0]
        defaults = {k: v for k, v in self._parameters(entry).items() if v is not inspect.Parameter.empty}
        return f"{text or name_of(entry)}  [{_listed(defaults)}]" if defaults else text or name_of(entry)


def name_of(function: Any) -> str:
    """A name for a callable that is the same in every process: its import path, where it has one."""
    if isinstance(function, Part):
        return str(function)
    if isinstance(function, partial):
        return name_of(function.func)
    named = function if hasattr(function, "__qualname__") else type(function)
    return f"{named.__module__}.{named.__qualname__}"


def _listed(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{k}={v:.12g}" if isinstance(v, float) else f"{k}={v}" for k, v in values.items())


def _import_function(key: str, path: str) -> Any:
    def refuse_standard_library(module: str) -> None:
        if module.replace(":", ".").partition(".")[0] in sys.stdlib_module_names:
            raise ValueError(f"`{key}` {path!r} is in Python's standard library. It must name a torch function.")

    refuse_standard_library(path)
    try:
        found = pkgutil.resolve_name(path)
    except (AttributeError, ImportError, ValueError) as error:
        raise ValueError(f"`{key}` {path!r} cannot be imported: {error}.") from error
    refuse_standard_library(getattr(found, "__module__", None) or "")
    return found
