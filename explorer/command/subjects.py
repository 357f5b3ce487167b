"""Finds the model or the MLIR that a command names, and makes its inputs."""

from __future__ import annotations

import argparse
import contextlib
import difflib
import functools
import importlib
import importlib.machinery
import importlib.util
import inspect
import os
import re
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import explorer
from explorer.errors import ExplorerError

_INPUT = re.compile(r"(?:(\w+)=)?(\d+(?:[x×,]\d+)*|scalar)(?::(\w+))?")
_SUFFIXES = (".mlir", ".mlirbc", ".pt2", ".onnx")
_DTYPES = {"f": "float", "bf": "bfloat", "i": "int", "u": "uint"}


@dataclass(frozen=True)
class Input:
    keyword: str | None
    shape: tuple[int, ...]
    dtype: str

    def tensor(self) -> Any:
        """Returns a random tensor. Integers are 0 or 1, which suit both token ids and masks."""
        import torch

        name = re.sub(r"^(bf|f|i|u)(?=\d)", lambda match: _DTYPES[match[1]], self.dtype)
        dtype = getattr(torch, name, None)
        if not isinstance(dtype, torch.dtype):
            raise ExplorerError(
                f"{self.dtype!r} is not a dtype. Try float32, float16, int64 or bool."
            )
        if dtype.is_floating_point or dtype.is_complex:
            return torch.randn(self.shape).to(dtype)
        return torch.randint(2, self.shape).to(dtype)


def _input(text: str) -> Input:
    if not (found := _INPUT.fullmatch(text)):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a shape. Write 1x3x224x224, 1x128:int64 or mask=1x128:bool"
        )
    return Input(found[1], tuple(map(int, re.findall(r"\d+", found[2]))), found[3] or "float32")


def add_subject(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "target",
        help="package.module:name, file.py:name, or a file of MLIR, .pt2 or .onnx. The name is a "
        "module, a function of tensors, or a factory with no arguments that returns a model or "
        "(model, *inputs)",
    )
    add(
        "-i",
        "--input",
        action="append",
        default=[],
        type=_input,
        metavar="[NAME=]SHAPE[:DTYPE]",
        help="a random input, such as 1x3x224x224 or 1x128:int64; give one for each",
    )
    add("--train", action="store_true", help="trace in training mode, not in eval mode")
    add("--meta", action="store_true", help="build the model without memory for its weights")
    add("--function", help="which function of an MLIR file (default: main, or the only one)")
    add("--device", help="what to compile for; see `explorer devices` (default: cpu)")
    add("--no-optimize", action="store_true", help="compile with few optimisations")


@dataclass(frozen=True)
class Loaded:
    subject: Any  # a Computation, or a Stage of MLIR
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    options: argparse.Namespace

    @functools.cached_property
    def program(self) -> Any:
        chosen = {"function": self.options.function} if self.is_opened else {}
        optimize = not self.options.no_optimize
        return self.subject.compile(self.options.device, optimize=optimize, **chosen)

    @property
    def is_opened(self) -> bool:
        return not isinstance(self.subject, explorer.Computation)

    @functools.cached_property
    def inputs(self) -> tuple[Any, ...]:
        """The positional inputs. MLIR and ONNX state their types, so they need no --input."""
        has_none = (self.is_opened or self.subject.defaults_to_examples) and not (
            self.args or self.kwargs
        )
        return tuple(self.program.example_inputs()) if has_none else self.args

    def stage(self, name: str) -> Any:
        return self.program.stages[name]


def load(options: argparse.Namespace) -> Loaded:
    path = Path(options.target).expanduser()
    is_file = path.suffix.lower() in _SUFFIXES or (
        os.path.isfile(path) and path.suffix.lower() != ".py"
    )
    place, _, name = options.target.rpartition(":")
    if not is_file and not (place and name):
        raise ExplorerError(
            f"{options.target!r} names no model. "
            "Write package.module:name, file.py:name, file.mlir, file.pt2 or file.onnx."
        )
    import torch

    from explorer.recording import exported, onnx

    torch.manual_seed(0)
    # What the user's code prints must not end up in a figure or in IR on standard output.
    with contextlib.redirect_stdout(sys.stderr):
        found = None if is_file else _attribute(_module(place), name, place)
        with torch.device("meta") if options.meta else contextlib.nullcontext():
            model, *given = (path,) if is_file else _build(found, name)
            args = tuple(x.tensor() for x in options.input if not x.keyword)
            kwargs = {x.keyword: x.tensor() for x in options.input if x.keyword}
        args = args if options.input else tuple(given)
        if exported.is_exported(model):
            model, args, kwargs = exported.as_call(model, args, kwargs)
            return Loaded(explorer.trace(model, *args, **kwargs), args, kwargs, options)
        if onnx.is_onnx(model):
            return Loaded(explorer.open_onnx(model), args, kwargs, options)
        if is_file:
            stage = explorer.open_mlir(path)
            sys.stderr.writelines(f"Left out: {error}\n" for error in stage.errors)
            return Loaded(stage, args, kwargs, options)
        if isinstance(model, torch.nn.Module):
            model.train(options.train)
        hint = (
            "Check --input." if options.input else "Give its inputs, such as --input 1x3x224x224."
        )
        with _reporting_user_errors("The model", hint):
            return Loaded(explorer.trace(model, *args, **kwargs), args, kwargs, options)


@contextlib.contextmanager
def _reporting_user_errors(what: str, hint: str = "") -> Iterator[None]:
    try:
        yield
    except ExplorerError:
        raise
    except Exception as error:
        libraries = [os.path.dirname(sys.modules[x].__file__ or "") for x in ("explorer", "torch")]
        ours = (*libraries, "<frozen", os.path.dirname(contextlib.__file__) + os.sep + "importlib")
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [x for x in frames if not x.filename.startswith((*ours, contextlib.__file__))]
        lines = "".join(traceback.format_list(theirs[-2:]))
        message = f"{what} raised {type(error).__name__}: {error}\n{lines}{hint}"
        raise ExplorerError(message.rstrip()) from None


def _module(place: str) -> ModuleType:
    if not place.lower().endswith(".py"):
        sys.path.insert(0, os.getcwd())  # as `python -m` does
        with _reporting_user_errors(f"Importing {place}"):
            return importlib.import_module(place)
    path = Path(place).expanduser().resolve()
    name = f"_{path.stem}" if path.stem in sys.modules else path.stem
    loader = importlib.machinery.SourceFileLoader(name, str(path))  # whatever the suffix's case
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    if not path.is_file() or not spec or not spec.loader:
        raise ExplorerError(f"There is no file {place!r}.")
    sys.path.insert(0, str(path.parent))  # as `python file.py` does
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    with _reporting_user_errors(f"Importing {place}"):
        spec.loader.exec_module(module)
    return module


def _attribute(module: ModuleType, name: str, place: str) -> Any:
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        names = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        close = ", ".join(difflib.get_close_matches(name, names, 4, cutoff=0)) or "none"
        raise ExplorerError(f"{place} has no {name!r}. The closest names are: {close}.") from None


def _build(found: Any, name: str) -> tuple[Any, ...]:
    """Returns the model, followed by any inputs that its factory gave."""
    import torch

    if inspect.isclass(found) or (not isinstance(found, torch.nn.Module) and _is_factory(found)):
        with _reporting_user_errors(f"{name}()", "Name a factory that takes no arguments."):
            found = found()
    model, *inputs = found if isinstance(found, tuple) and found else (found,)
    if not callable(model) and type(model).__name__ != "ExportedProgram":
        raise ExplorerError(
            f"{name} must give a module or a function, not a {type(model).__name__}."
        )
    is_nested = len(inputs) == 1 and isinstance(inputs[0], tuple)
    return (model, *(inputs[0] if is_nested else inputs))


def _is_factory(function: Any) -> bool:
    try:
        inspect.signature(function).bind()
    except (TypeError, ValueError):
        return False
    return True
