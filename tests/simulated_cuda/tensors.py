"""Tensors that claim to be on cuda:0, and the dispatch of torch's operations on
them.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tests.simulated_cuda.device import Kind

aten = torch.ops.aten
CUDA = torch.device("cuda", 0)

_PRODUCTS = {aten.mm, aten.addmm, aten.bmm}
_NEED_VALUES_ON_THE_HOST = {
    aten._local_scalar_dense,
    aten.nonzero,
    aten.masked_select,
    aten.equal,
}
_INDEXING = {aten.index, aten.index_put_, aten.index_put}
_RUBBISH = 0x7F


class DeviceTensor(torch.Tensor):
    """`inner` holds its values on the CPU, or its shape alone on the meta device."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner, allocation):
        layout = {
            "strides": inner.stride(),
            "storage_offset": inner.storage_offset(),
            "dtype": inner.dtype,
        }
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, device=CUDA, **layout
        )
        tensor.inner = inner
        tensor.allocation = allocation
        return tensor

    def __repr__(self):
        return f"DeviceTensor({self.inner})"

    def tolist(self):
        return self.cpu().tolist()

    def new_tensor(self, data):
        return torch.tensor(data, dtype=self.dtype).to(CUDA)

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        raise RuntimeError(
            f"{operation} was called on a thread, or at a time, "
            "that has no simulated device"
        )


def unwrap(value):
    return value.inner if isinstance(value, DeviceTensor) else value


class Dispatcher(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self._device = device
        self._backing = torch.device("cpu" if device.values else "meta")

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [
            leaf
            for leaf in tree_leaves((args, kwargs))
            if isinstance(leaf, torch.Tensor)
        ]
        on_device = [tensor for tensor in tensors if isinstance(tensor, DeviceTensor)]
        targets = [
            leaf.type
            for leaf in (*args, *kwargs.values())
            if isinstance(leaf, torch.device)
        ]
        if not on_device and "cuda" not in targets:
            return self._on_host(operation, args, kwargs)
        if (
            operation._can_decompose()
        ):  # inference mode lets composite operations through whole
            with self:
                return operation.decompose(*args, **kwargs)

        on_host = [tensor for tensor in tensors if not isinstance(tensor, DeviceTensor)]
        if operation is aten._to_copy.default and "cpu" in targets:
            return self._download(args[0], kwargs)
        if operation in (aten._to_copy.default, aten.copy_.default) and on_host:
            return self._upload(operation, args, kwargs)
        if on_device and any(tensor.dim() for tensor in on_host):
            self._device.refuse(Kind.MIXED_DEVICES, str(operation))
        if _needs_values(operation, args):
            self._device.wait_for_everything(str(operation))
            if (
                not self._device.values
                and operation.overloadpacket is aten._local_scalar_dense
            ):
                return 1
        return self._run(operation, args, kwargs, on_device)

    def _on_host(self, operation, args, kwargs):
        is_pinned = kwargs.pop("pin_memory", None)
        result = operation(*args, **kwargs)
        if is_pinned:
            result.is_page_locked = True
        return result

    def _download(self, source, kwargs):
        copy = torch.zeros(
            source.shape, dtype=kwargs.get("dtype") or source.dtype, device="cpu"
        )
        if self._device.values:
            copy.copy_(source.inner)
        if not kwargs.get("non_blocking"):
            self._device.wait_for_everything("a copy to the host")
            return copy
        landing = torch.full_like(copy, _RUBBISH)
        self._device.download(lambda: landing.copy_(copy))
        return landing

    def _upload(self, operation, args, kwargs):
        is_in_place = operation is aten.copy_.default
        source = args[1] if is_in_place else args[0]
        if isinstance(source, DeviceTensor):
            return args[0].copy_(self._download(source, {}))
        self._device.forbid_in_capture("a copy from the host")
        is_queued = kwargs.get("non_blocking") or args[2:] == (True,)
        if not (is_queued and getattr(source, "is_page_locked", False)):
            self._device.wait_for_everything(
                "a copy from the host that is blocking or not pinned"
            )
        if is_in_place:
            return self._run(
                operation, (args[0], source.to(self._backing)), {}, [args[0]]
            )
        return self._run(operation, args, kwargs, [])

    def _run(self, operation, args, kwargs, on_device):
        device = self._device
        if kwargs.get("device") is not None:
            kwargs["device"] = self._backing
        kwargs.pop("pin_memory", None)
        plain_args, plain_kwargs = tree_map(unwrap, (args, kwargs))
        memory = [tensor.allocation for tensor in on_device]
        if operation.overloadpacket in _PRODUCTS:
            memory.append(device.cublas_workspace())

        def compute():
            return operation(*plain_args, **plain_kwargs)

        if operation._schema.is_mutable:
            device.launch(compute if device.values else None, memory)
            return kwargs.get("out", args[0] if args else None)

        if device.recording and operation is aten.index.Tensor:
            # A capture runs nothing, so the indices may still hold rubbish.
            source, indices = plain_args
            result = operation(
                source, tree_map_only(torch.Tensor, torch.zeros_like, indices)
            )
        else:
            result = compute()
        wrapped = tree_map(lambda value: self._wrap(value, on_device), result)
        if not operation.is_view and "empty" not in operation.__name__:
            recompute = (
                (lambda: tree_map(_overwrite, result, compute()))
                if device.recording
                else None
            )
            device.launch(recompute if device.values else None, memory)
        return wrapped

    def _wrap(self, value, operands):
        if not isinstance(value, torch.Tensor):
            return value
        storage = value.untyped_storage()
        for operand in operands:
            if operand.inner.untyped_storage() is storage:
                return DeviceTensor(value, operand.allocation)
        return DeviceTensor(value, self._device.allocate(storage.nbytes()))


def _needs_values(operation, args):
    """A boolean mask as an index has a result whose size the host must know."""
    if operation.overloadpacket in _INDEXING:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return operation.overloadpacket in _NEED_VALUES_ON_THE_HOST


def _overwrite(old, new):
    return old.copy_(new)
