"""Pickles what notebooks define, for the worker: cloudpickle, and the kinds of function that it cannot send."""

import importlib.util
import inspect
import io
import linecache
import pickle
import sys
import types
from importlib.machinery import ExtensionFileLoader
from typing import Any

import cloudpickle
import torch


def _imported(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _initialise(kernel: Any, state: tuple[Any, dict[str, Any]]) -> None:
    kernel.__init__(state[0], **state[1])


def _compile(function: Any, backend: Any, fullgraph: bool, dynamic: bool | None) -> Any:
    return torch._dynamo.optimize(backend, nopython=fullgraph, dynamic=dynamic)(function)


def _extension(name: str, path: str) -> types.ModuleType:
    return importlib.util.module_from_spec(importlib.util.spec_from_file_location(name, path))  # type: ignore[arg-type]


def _is(value: object, module: str, name: str) -> bool:
    """isinstance, for a class that is slow to import: if its module is not loaded, nothing is one."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _by_name(value: Any, function: Any) -> Any:
    module, name = getattr(function, "__module__", "__main__"), getattr(function, "__name__", "")
    found = module != "__main__" and getattr(sys.modules.get(module), name, None) is value
    return (_imported, (module, name)) if found else None


def _recompiled(original: Any, context: Any) -> Any:
    if _is(context, "torch._dynamo.eval_frame", "DisableContext"):
        return torch.compiler.disable, (original,)
    backend = context.callback
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    return _compile, (original, backend, context.fullgraph, context._dynamic)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.cells: dict[str, Any] = {}

    def reducer_override(self, value: Any) -> Any:
        if _is(value, "triton.runtime.jit", "JITFunction"):  # it holds locks and loaded binaries: define it afresh
            names = "do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline", "launch_metadata"
            state = value.fn, {name: getattr(value, name) for name in names}
            return _by_name(value, value.fn) or (object.__new__, (type(value),), state, None, None, _initialise)
        if _is(value, "triton.runtime.interpreter", "InterpretedFunction"):
            return _by_name(value, value.fn) or (type(value), (value.fn,))
        if _is(value, "torch._dynamo.eval_frame", "OptimizedModule"):
            return _recompiled(value._orig_mod, value.dynamo_ctx)
        if isinstance(value, types.FunctionType):
            if getattr(value, "_torchdynamo_wrapper_id", None) == id(value):  # functools.wraps copies the attribute
                context = inspect.getclosurevars(value).nonlocals["self"]
                return _by_name(value, value) or _recompiled(value._torchdynamo_orig_callable, context)  # type: ignore[attr-defined]
            # Triton compiles from source text, and a cell's is only in this process's line cache.
            entry = linecache.cache.get(value.__code__.co_filename, ())
            if len(entry) == 4 and entry[1] is None:
                self.cells[value.__code__.co_filename] = entry
        if isinstance(value, types.ModuleType) and isinstance(value.__dict__.get("__loader__"), ExtensionFileLoader):
            if value.__name__ not in sys.modules:  # as torch's load_inline leaves it
                return _extension, (value.__name__, value.__file__)
        if isinstance(value, types.ModuleType) and type(value) is not types.ModuleType:  # such as torch.backends
            return importlib.import_module, (value.__name__,)
        return super().reducer_override(value)


def dumps(value: object) -> bytes:
    pickler = _Pickler(file := io.BytesIO())
    pickler.dump(value)
    return pickle.dumps((pickler.cells, file.getvalue()))


def loads(data: bytes) -> Any:
    cells, payload = pickle.loads(data)
    linecache.cache.update(cells)
    return pickle.loads(payload)
