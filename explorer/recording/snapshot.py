"""Puts back the Python-side state that a traced call changes: attributes, gradients, optimizers."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook


class Snapshot:
    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._containers: list[tuple[Any, Any]] = []
        self._tensors: list[tuple[torch.Tensor, torch.Tensor | None]] = []
        self._optimizers: list[tuple[torch.optim.Optimizer, int]] = []

    @contextlib.contextmanager
    def kept(self, model: object) -> Iterator[None]:
        """Saves the model, and each module and optimizer as this thread first calls it."""
        thread = threading.get_ident()

        def before_call(owner: object, *args: Any) -> None:
            if threading.get_ident() == thread:
                self._save_owner(owner)

        self._save_owner(getattr(model, "__self__", model))
        with (
            torch.nn.modules.module.register_module_forward_pre_hook(before_call),
            register_optimizer_step_pre_hook(before_call),
        ):
            try:
                yield
            finally:
                self._restore()

    def save_gradient(self, leaf: torch.Tensor) -> None:
        self._tensors.append((leaf, leaf.grad))

    def rebound(self) -> Iterator[tuple[torch.Tensor, Any]]:
        """Each tensor attribute that has been assigned something else, and what that is."""
        for container, saved in self._containers:
            now = container if isinstance(container, dict) else dict(enumerate(container))
            for key, old in saved.items() if isinstance(saved, dict) else enumerate(saved):
                new = now.get(key)
                pairs = [(old, new)]
                if isinstance(old, tuple) and isinstance(new, tuple) and len(old) == len(new):
                    pairs = list(zip(old, new, strict=True))
                for before, after in pairs:
                    if isinstance(before, torch.Tensor) and after is not before:
                        yield before, after

    def optimizer_state(self, weight: torch.Tensor) -> Iterator[tuple[str, Any]]:
        for optimizer, _ in self._optimizers:
            yield from optimizer.state.get(weight, {}).items()

    def started_an_optimizer(self, is_local: Callable[[Any], bool]) -> bool:
        """One whose weights were all made by the call starts afresh in every call."""
        return any(
            _state_size(optimizer) > size and not all(map(is_local, optimizer.state))
            for optimizer, size in self._optimizers
        )

    def _save_owner(self, owner: object) -> None:
        if id(owner) in self._seen:
            return
        if isinstance(owner, torch.nn.Module):
            for module in owner.modules():
                self._seen.add(id(module))
                self._save(vars(module), depth=2)
        elif isinstance(owner, torch.optim.Optimizer):
            self._seen.add(id(owner))
            self._optimizers.append((owner, _state_size(owner)))
            self._save(vars(owner), depth=3)
        elif hasattr(owner, "__dict__") and not isinstance(owner, type):
            self._save(vars(owner), depth=2)

    def _save(self, container: Any, depth: int) -> None:
        if depth and isinstance(container, dict | list) and id(container) not in self._seen:
            self._seen.add(id(container))
            saved = dict(container) if isinstance(container, dict) else list(container)
            self._containers.append((container, saved))
            for item in saved.values() if isinstance(saved, dict) else saved:
                self._save(item, depth - 1)

    def _restore(self) -> None:
        for container, saved in self._containers:
            if isinstance(container, list):
                container[:] = saved
                continue
            for key in container.keys() - saved.keys():
                del container[key]
            container.update(saved)
        for leaf, gradient in self._tensors:
            leaf.requires_grad_(True).grad = gradient


def _state_size(optimizer: torch.optim.Optimizer) -> int:
    return sum(len(state) for state in optimizer.state.values())
