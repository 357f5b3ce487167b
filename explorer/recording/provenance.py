"""Finds the source of the op that is being recorded: from Python's stack, from the FX node that a
GraphModule is running, or from an interpreter that states it."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import re
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from types import CodeType, FrameType
from typing import Any

import torch

from explorer.graph import Frame, Phase, Scope, Source
from explorer.graph.names import join_path, unique
from explorer.recording import torch_private
from explorer.recording.memo import Memo

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_OPTIMIZERS = (_TORCH + "optim" + os.sep, os.path.join(_TORCH, "nn", "utils", "clip_grad.py"))
_STACK_DEPTH = 12
_FORWARD_OPS_KEPT = 20_000
_MODULE_CALL_CODE = torch_private.MODULE_CALL
_NOTE = "<explorer call>"  # our key among the locals of a module call's frame
_MAX_DISTINCT_CALLS = 16  # per module; with more, a long loop would never reuse a cached source
_TRACEBACK_LINE = re.compile(r'File "(.*)", line (\d+), in (.*)(?:\n {4}(.*))?')
# PyTorch's own files, wherever it was installed when a graph was made, and FX's generated code.
_NON_USER_FILE = re.compile(rf"^{re.escape(_TORCH)}|(^|-packages[/\\])torch[/\\]|^<eval_with_key>")
_call_numbers = itertools.count()
_frames: Memo[tuple[Frame, CodeType]] = Memo()


# What a stack frame contributes to an op's source. These are ints, since an enum is slow to read.
_HIDDEN = 1  # nothing
_LINE = 2
_TOP = 3  # its line, and that no frame above it matters
_METHOD = 4  # its line, and perhaps a module
_MODULE_CALL = 5

# Keyed by id, since code objects are slow to hash. An entry is removed with its code object.
_roles: dict[int, int] = {}
_generation = 0  # incremented whenever an id may be reused for other code


def _role_of(code: CodeType) -> int:
    if code is _MODULE_CALL_CODE:
        role = _MODULE_CALL
    elif code.co_name == "forward":
        role = _METHOD
    elif code.co_filename.startswith((_TORCH, _OURS, "<frozen")):
        role = _LINE if code.co_filename.startswith(_OPTIMIZERS) else _HIDDEN
    elif code.co_varnames[:1] == ("self",) and not code.co_name.startswith("__"):
        role = _METHOD
    else:
        role = _TOP if code.co_name == "<module>" else _LINE
    weakref.finalize(code, _forget, id(code)).atexit = False  # type: ignore[misc]
    _roles[id(code)] = role
    return role


def _forget(identity: int) -> None:
    global _generation
    _roles.pop(identity, None)
    _generation += 1


class Provenance:
    """Finds the source of each op. It installs no hooks, so other threads are unaffected."""

    def __init__(self, entry: FrameType | None = None, model: object = None) -> None:
        """Frames above `entry` are left out, except the nearest, which made the call."""
        self.roots: dict[torch.nn.Module, str] = {}
        self._entry = entry
        self._given: Source | None = None
        self._scopes: dict[tuple[Any, ...], Scope] = {}
        self._paths: dict[torch.nn.Module, dict[torch.nn.Module, str]] = {}
        self._forward_ops: dict[int, Source] = {}
        self._calls: Memo[int] = Memo()
        self._call_counts: collections.Counter[int] = collections.Counter()  # by a module's id
        # Called with a module and its arguments, when the first op of its first call is recorded.
        self.on_first_call: Callable[[torch.nn.Module, Any, Any], None] = lambda *call: None
        self._sources: Memo[Source] = Memo()
        if isinstance(model, torch.nn.Module):
            self.roots[model] = ""

    @contextlib.contextmanager
    def at(self, source: Source) -> Iterator[None]:
        """Attributes the ops inside to `source`. An interpreter's own stack would be useless."""
        outer, self._given = self._given, source
        try:
            yield
        finally:
            self._given = outer

    def locate(self) -> Source:
        node = torch_private.running_autograd_node()
        # A backward graph already has the right source.
        if self._given and self._given.phase == "backward":
            return self._given
        if node is not None:
            return replace(self._forward_ops.get(node) or self._from_stack(), phase="backward")
        source = self._given or self._from_stack()
        if torch.is_grad_enabled():
            if len(self._forward_ops) > 2 * _FORWARD_OPS_KEPT:
                self._forward_ops = dict(list(self._forward_ops.items())[-_FORWARD_OPS_KEPT:])
            self._forward_ops.setdefault(torch_private.newest_autograd_node(), source)
        return source

    def restart_calls(self) -> None:
        """Restarts the count of each module's calls, so that a new graph reuses cached sources."""
        self._call_counts.clear()

    def forget_modules(self) -> None:
        """Drops references to the modules seen so far, which may now be changed or deleted."""
        for cache in (self.roots, self._scopes, self._paths, self._call_counts):
            cache.clear()

    def module_paths(self) -> dict[torch.nn.Module, str]:
        return {chain[-1]: scope.path for chain, scope in self._scopes.items()}

    def _from_stack(self) -> Source:
        """Returns the current source, cached by a cheap key since training steps repeat."""
        key = self._stack_key(sys._getframe(2))
        if (source := self._sources.get(key)) is None:
            source = self._sources.keep(key, self._describe_stack())
        return source

    def _stack_key(self, frame: FrameType | None) -> tuple[Any, ...]:
        """Returns a key that is equal for stacks at the same instructions in the same modules."""
        places, call = _up_to_a_module_call(frame)
        return places if call is None else (*places, self._call_number(call))

    def _call_number(self, frame: FrameType) -> int:
        """Returns a number for a module's call and the stack above it, which is fixed meanwhile.

        The number is stored on PyTorch's frame: holding the frame would keep its tensors alive.
        """
        unnumbered, number = [], -1
        call: FrameType | None = frame
        while call is not None:  # a loop, since modules may be nested as deep as Python allows
            variables = call.f_locals
            if _NOTE in variables:
                number, _ = variables[_NOTE]
                break
            places, call = _up_to_a_module_call(call.f_back)
            unnumbered.append((variables, places))
        for variables, places in reversed(unnumbered):
            module = variables["self"]
            if not (earlier := self._call_counts[id(module)]):
                self.on_first_call(module, variables["args"], variables["kwargs"])
            self._call_counts[id(module)] += 1
            key = (weakref.ref(module), earlier % _MAX_DISTINCT_CALLS, places, number)
            if (known := self._calls.get(key)) is None:
                known = self._calls.keep(key, next(_call_numbers))
            number, variables[_NOTE] = known, (known, key[1])
        return number

    def _describe_stack(self) -> Source:
        stack: list[Frame] = []
        calls: list[tuple[torch.nn.Module, FrameType]] = []
        phase: Phase = "forward"
        outside, innermost_node = False, None
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            code = frame.f_code
            outside = outside or frame is self._entry
            node = None if outside else torch_private.running_fx_node(frame)
            if node and not calls:
                innermost_node = node
            if not outside and (_roles.get(id(code)) or _role_of(code)) in (_METHOD, _MODULE_CALL):
                module = frame.f_locals.get("self")
                if isinstance(module, torch.nn.Module):
                    if calls and calls[-1][0] is module:
                        calls.pop()
                    calls.append((module, frame))
            if node and (frames := user_frames(node.stack_trace or "")):
                stack += frames[::-1]
            elif not code.co_filename.startswith((_TORCH, _OURS, "<frozen")):
                found = frame_at(code.co_filename, code, frame.f_lineno)
                if len(stack) < _STACK_DEPTH:
                    stack.append(found)
                elif stack[-1].is_in_library and not found.is_in_library:
                    stack[-1] = found  # however deep a library goes, the user's line is kept
                if outside or code.co_name == "<module>":
                    break
            elif not calls and code.co_filename.startswith(_OPTIMIZERS):
                phase = "optimizer"
            frame = frame.f_back
        scopes = self._nest(calls[::-1])
        if innermost_node:
            scopes = (*scopes[:-1], *modules_of(innermost_node, scopes[-1]))
        return Source(tuple(reversed(stack)), scopes, phase)

    def _nest(self, calls: list[tuple[torch.nn.Module, FrameType]]) -> tuple[Scope, ...]:
        scopes = []
        chain: tuple[torch.nn.Module, ...] = ()
        for module, frame in calls:
            chain = (*chain, module)
            if chain not in self._scopes:
                path = self._path(chain, frame)
                self._scopes[chain] = Scope(path, type(module).__name__, _settings(module))
            _, call = frame.f_locals.get(_NOTE, (0, 0))
            scopes.append(replace(self._scopes[chain], call=call) if call else self._scopes[chain])
        return tuple(scopes)

    def _path(self, chain: tuple[torch.nn.Module, ...], frame: FrameType) -> str:
        *outer, module = chain
        for root, prefix in self.roots.items():
            if root not in self._paths:
                self._paths[root] = {child: path for path, child in root.named_modules()}
            if module in self._paths[root]:
                return join_path(prefix, self._paths[root][module])
        # A module that none of the known ones owns: a second model, a loss, one kept in a list.
        if not outer and not self.roots and next(module.children(), None):
            path = ""
        else:
            parent = self._scopes[tuple(outer)].path if outer else ""
            path = unique(join_path(parent, _variable_name(module, frame)), self.roots.values())
        self.roots[module] = path
        return path


def is_hidden_file(file: str) -> bool:
    """Whether the file is PyTorch's, ours or Python's own, so that sources leave its frames out."""
    return file.startswith((_TORCH, _OURS, "<frozen", "<eval_with_key>", contextlib.__file__))


def is_users_file(file: str) -> bool:
    return not _NON_USER_FILE.search(file)


def user_frames(traceback: str, make: Callable[..., Frame] = Frame.claimed) -> list[Frame]:
    """Returns a traceback's frames outside PyTorch. A graph may have come from a file, so by
    default they are only claims."""
    found = (x for x in _TRACEBACK_LINE.findall(traceback) if is_users_file(x[0]))
    return [make(file, int(line), name, code) for file, line, name, code in found]


def scopes_named(names: Sequence[str], outer: tuple[Scope, ...] = ()) -> tuple[Scope, ...]:
    """Returns modules for a path such as ["layer1", "layer1.0", "conv"]. A module's kind is its
    name without a number, since that is all that copies of a block differ in."""
    scopes, previous = list(outer), ""
    for name in filter(None, names):
        own = name.removeprefix(f"{previous}.")
        kind = re.sub(r"[._]\d+$", "", name).rpartition(".")[2] or name
        scopes.append(Scope(join_path(scopes[-1].path if scopes else "", own), kind))
        previous = name
    return tuple(scopes)


def modules_of(node: torch.fx.Node, own: Scope, path_of: Callable[[str], str] = str) -> list[Scope]:
    """Returns the module scopes in an FX node's metadata, starting with the root scope `own`."""
    scopes = {own.path: own}
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    for key, (path, kind) in stack.items():
        name = getattr(kind, "__name__", None) or kind.rpartition(".")[2]
        if not name.startswith("_empty_nn_module_stack"):
            call = int(key.partition("@")[2] or 0) % _MAX_DISTINCT_CALLS
            scope = Scope(join_path(own.path, path_of(path)), name, call=call)
            scopes[scope.path] = scope
    return list(scopes.values())


def _up_to_a_module_call(frame: FrameType | None) -> tuple[tuple[Any, ...], FrameType | None]:
    """Returns the running instructions below the nearest module call, and that call's frame."""
    places: list[Any] = [_generation]
    while frame is not None:
        code = frame.f_code
        role = _roles.get(id(code)) or _role_of(code)
        if role == _HIDDEN:
            frame = frame.f_back
            continue
        if role == _MODULE_CALL:
            return tuple(places), frame
        places += (id(code), frame.f_lasti)
        if role == _TOP:
            break
        caller = frame.f_back
        if role == _METHOD and (caller is None or caller.f_code is not _MODULE_CALL_CODE):
            module = frame.f_locals.get("self")
            places.append(isinstance(module, torch.nn.Module) and weakref.ref(module))
        frame = caller
    return tuple(places), None


def _variable_name(module: torch.nn.Module, frame: FrameType | None) -> str:
    while frame is not None and frame.f_code.co_filename.startswith((_TORCH, _OURS)):
        frame = frame.f_back
    variables = {**frame.f_globals, **frame.f_locals} if frame else {}
    names = (name for name, value in variables.items() if value is module)
    return next((n for n in names if n != "self" and n[0] != "_"), type(module).__name__.lower())


def _settings(module: torch.nn.Module) -> str:
    try:
        with torch_private.without_torch_function():
            return module.extra_repr()
    except Exception:  # a description is not worth failing a trace for
        return ""


def raised_at(error: Exception) -> Source:
    """Returns the user's frames in an error's traceback."""
    steps = ((frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__))
    own = (x for x in steps if not is_hidden_file(x[0].co_filename))
    return Source(tuple(frame_at(code.co_filename, code, line) for code, line in own))


def frame_at(file: str, code: CodeType, line: int) -> Frame:
    """Returns a cached `Frame`, keyed by code object: a re-run cell keeps its file name.

    The key uses the code's id, because code that Dynamo has rewritten may be unhashable.
    """
    key = file, id(code), line
    known = _frames.get(key) or _frames.keep(key, (Frame.witnessed(file, line, code.co_name), code))
    return known[0]
