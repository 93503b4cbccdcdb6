"""Checks the tensors that stand for one quantized matrix, and reads them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from typica.errors import TypicaError
from typica.kernels.weight import Weight
from typica.model import refusals
from typica.model.schemes import packing
from typica.model.schemes.layout import FLOATS, Expected, Layout, Matrix
from typica.model.tensor_files import TensorFiles


def is_quantized(files: TensorFiles, path: str, layouts: Sequence[Layout]) -> bool:
    """Tells whether a module has codes in place of a plain weight."""
    if files.dtypes.get(f"{path}.weight") in FLOATS:
        return False
    return any(f"{path}.{layout.codes_name}" in files.shapes for layout in layouts)


class QuantizedModule:
    """A module whose tensors have the names, shapes and dtypes of one of `layouts`."""

    def __init__(
        self,
        files: TensorFiles,
        path: str,
        matrix: Matrix,
        layouts: Sequence[Layout],
        *,
        has_bias: bool,
    ) -> None:
        self._files = files
        self._model = files.model
        self._path = path
        self._matrix = matrix
        self._has_bias = has_bias
        self._layout = min(layouts, key=self._misfit)
        self._stored = self._stored_of(self._layout)
        faults = self._faults(self._layout)
        if faults:
            raise faults[0]

    @property
    def keys(self) -> list[str]:
        """The tensors that `read` uses."""
        return list(map(self._key, self._stored))

    @property
    def stays_packed(self) -> bool:
        return packing.can_pack(self._layout, self._matrix)

    def size(self, dtype: torch.dtype) -> int:
        """Returns the bytes that the weight takes once it is read."""
        if not self.stays_packed:
            return math.prod(self._matrix) * dtype.itemsize
        scale_dtype = self._files.dtypes[self._key(self._layout.scales_name)]
        return packing.packed_size(self._layout, self._matrix, scale_dtype)

    def read(self, device: torch.device, dtype: torch.dtype) -> Weight:
        """Values are checked on the host, so that nothing waits for the device."""
        tensors = {name: self._read_tensor(name) for name in self._stored}
        unpacked = self._layout.unpack(tensors, self._matrix, device)
        if unpacked.group_index is not None:
            self._require_whole_groups(unpacked.group_index)
        if self.stays_packed:
            return packing.pack(self._layout, unpacked)
        weight = packing.expand(self._layout, unpacked, dtype)
        refusals.require_finite(self._model, self._path, weight.tensor)
        return weight

    def _key(self, name: str) -> str:
        return f"{self._path}.{name}"

    def _expected(self, layout: Layout) -> dict[str, Expected]:
        tensors = layout.tensors(self._matrix)
        if not self._has_bias:  # AutoGPTQ saved one of zeros all the same
            shape = (self._matrix.outputs,)
            tensors["bias"] = Expected([shape], FLOATS, is_optional=True, value=0)
        return tensors

    def _stored_of(self, layout: Layout) -> dict[str, Expected]:
        return {
            name: expected
            for name, expected in self._expected(layout).items()
            if self._key(name) in self._files.shapes
        }

    def _misfit(self, layout: Layout) -> tuple[int, int]:
        """The best layout accounts for the most tensors, and then has fewest faults."""
        return -len(self._stored_of(layout)), len(self._faults(layout))

    def _faults(self, layout: Layout) -> list[TypicaError]:
        faults = []
        for name, expected in self._expected(layout).items():
            key = self._key(name)
            if key not in self._files.shapes:
                if not expected.is_optional:
                    faults.append(refusals.missing_tensor(self._model, key))
                continue
            dtype = self._files.dtypes[key]
            if dtype not in expected.dtypes:
                faults.append(self._mismatch(f"{key} as {dtype}", expected.dtypes[0]))
            shape = self._files.shapes[key]
            if shape not in expected.shapes:
                found = f"{key} in the shape {list(shape)}"
                faults.append(self._mismatch(found, list(expected.shapes[0])))
        return faults

    def _read_tensor(self, name: str) -> Tensor:
        key = self._key(name)
        tensor = self._files.read(key)
        refusals.require_finite(self._model, key, _with_same_finiteness(tensor))
        value = self._stored[name].value
        if value is not None and (tensor.float() != torch.tensor(value)).any():
            raise self._mismatch(f"other values in {key}", torch.tensor(value).tolist())
        return tensor

    def _require_whole_groups(self, group_index: Tensor) -> None:
        in_order = packing.groups_in_order(self._layout, self._matrix)
        if not torch.equal(group_index.long().sort().values, in_order):
            group_size = self._layout.block(self._matrix).inputs
            found = f"other groups in the g_idx of {self._path}"
            raise self._mismatch(found, f"groups of {group_size} inputs")

    def _mismatch(self, found: str, expected: object) -> TypicaError:
        return TypicaError(
            f"{self._model} has {found}, where its config calls for {expected}. It is "
            "damaged, or quantized in a way that Typica cannot read: choose another."
        )


def _with_same_finiteness(tensor: Tensor) -> Tensor:
    """torch cannot sum 8-bit floats, so this gives wider ones that tell the same."""
    if tensor.dtype == torch.float8_e4m3fn:
        # Its two NaNs are the largest int8 and the largest uint8, so no copy is needed.
        largest = [tensor.view(kind).max() for kind in (torch.int8, torch.uint8)]
        return torch.stack([code.view(tensor.dtype).float() for code in largest])
    if tensor.dtype == torch.float8_e8m0fnu:
        return tensor.float()
    return tensor
