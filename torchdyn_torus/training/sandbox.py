"""Runs the user's own code on their model, and leaves no trace of that."""

import copy
import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..numerics import forked_rng, uncompiled

# Tensors up to this size are copied, as counters and metrics are. Larger ones are taken for data.
LARGEST_STATE = 2**20


@contextmanager
def sandboxed(model: nn.Module) -> Iterator[None]:
    """The model in evaluation mode, with gradients on and the same random draws each time.

    The global random states, the gradients and every attribute of its modules are then put back.
    """
    parameters = list(model.parameters())
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(uncompiled())
        stack.enter_context(forked_rng(weight.device for weight in parameters))
        stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        stack.callback(random.setstate, random.getstate())
        for weight in parameters:
            stack.callback(setattr, weight, "grad", weight.grad)
            stack.callback(weight.requires_grad_, weight.requires_grad)
            weight.grad = None
        for module in model.modules():
            own = vars(module)
            stack.callback(own.update, dict(own))
            stack.callback(own.clear)
            own.update({name: _scratch_copy(value) for name, value in own.items()})
        model.eval()
        yield


def _scratch_copy(value: Any) -> Any:
    if isinstance(value, Tensor):
        is_state = not (isinstance(value, nn.Parameter) or value.requires_grad)
        return value.clone() if is_state and value.numel() <= LARGEST_STATE else value
    if type(value) in (dict, OrderedDict, defaultdict):
        scratch = copy.copy(value)
        scratch.update({key: _scratch_copy(item) for key, item in value.items()})
        return scratch
    if type(value) in (list, set, deque):
        return copy.copy(value)
    if isinstance(
        value, torch.Generator | np.random.Generator | np.random.RandomState | random.Random
    ):
        return copy.deepcopy(value)
    return value
