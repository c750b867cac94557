"""A stand-in accelerator, which computes on the CPU under the strictest rules of real ones.

As CUDA does, it refuses operations that mix devices, generators of the CPU, and NumPy. As MPS does,
it refuses float64. So a GPU user's path through the code is tested without a GPU.
"""

import lightning.pytorch
import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten


class Backend(backend_registration._DummyBackendModule):
    """`torch.standin`. Its random numbers come from the CPU's generator."""

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


backend_registration._setup_privateuseone_for_python_backend("standin", Backend())
torch.autograd.set_multithreading_enabled(False)
DEVICE = torch.device("standin", 0)


class Remote(torch.Tensor):
    """A tensor on the device, whose values are in `local`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, local):
        if local.dtype in (torch.float64, torch.complex128):
            raise TypeError("The stand-in device has no float64.")
        layout = {"strides": local.stride(), "storage_offset": local.storage_offset()}
        return cls._make_wrapper_subclass(
            cls, local.shape, dtype=local.dtype, device=DEVICE, **layout
        )

    def __init__(self, local):
        self.local = local

    def __repr__(self):
        return f"Remote({self.local})"

    def __format__(self, spec):
        return format(self.local, spec)

    def __reduce_ex__(self, protocol):
        """Saved tensors load on the CPU, as with Lightning's `map_location`."""
        return self.local.__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        return self.detach().clone().requires_grad_(self.requires_grad)

    def data_ptr(self):
        return self.local.data_ptr()

    def tolist(self):
        return self.local.tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        _check_devices(op, args, kwargs)
        local_args, local_kwargs = tree_map_only(cls, lambda x: x.local, (args, kwargs))
        if target := kwargs.get("device"):
            local_kwargs["device"] = "cpu"
        result = op(*local_args, **local_kwargs)
        if op._schema.is_mutable and result is not None:
            return kwargs.get("out", args[0])
        return result if target == torch.device("cpu") else tree_map_only(torch.Tensor, cls, result)


def _check_devices(op, args, kwargs):
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{op} got a generator of the CPU.")
    if op is aten.copy_.default:
        return
    operands, indexes = (args, kwargs), op.__name__.lstrip("_").startswith(("index.", "index_put"))
    if indexes:
        operands = args[0], args[2:]  # Indices may come from the CPU, for values on the device.
    strays = [x for x in tree_leaves(operands) if type(x) in (torch.Tensor, torch.nn.Parameter)]
    # A single number may come from the CPU, unless it is what is written to or indexed.
    written = op._schema.is_mutable or indexes
    if any(x.ndim or (written and x is args[0]) for x in strays):
        raise RuntimeError(f"{op} got tensors on two devices, standin:0 and cpu.")


def _factory(op):
    return lambda *args, **kwargs: Remote(op(*args, **kwargs | {"device": "cpu"}))


# torch builds its other factories from the first two. The rest would resize their result.
FACTORIES = torch.library.Library("aten", "IMPL")
for _op in (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
    aten.eye.default,
    aten.linspace.default,
):
    FACTORIES.impl(_op, _factory(_op), "PrivateUse1")


@torch.library.impl(FACTORIES, "_copy_from", "PrivateUse1")
def _fill(source, target, non_blocking=False):
    """`torch.tensor` copies with Python's dispatch turned off."""
    target.local.copy_(source)
    return target


class Accelerator(lightning.pytorch.accelerators.CPUAccelerator):
    def setup_device(self, device):
        assert device == DEVICE


def placement():
    """The options that put a Trainer on the device."""
    return {"strategy": lightning.pytorch.strategies.SingleDeviceStrategy(DEVICE, Accelerator())}
