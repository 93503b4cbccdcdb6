"""Makes Triton's interpreter check every memory access against the argument that its
pointer came from.
"""

import numpy as np
import torch
from triton.runtime import interpreter

Builder = interpreter.InterpreterBuilder


def install():
    """For the rest of the process.

    TRITON_INTERPRET must have been set before Triton was imported.
    """
    _tag_arguments()
    for name in ("create_addptr", "create_broadcast", "create_expand_dims"):
        _pass_tag_on(name, operand=0)
    _pass_tag_on("create_splat", operand=1)
    _check_access("create_masked_load", pointers=0, mask=1)
    _check_access("create_masked_store", pointers=0, mask=2)
    _check_access("create_atomic_rmw", pointers=1, mask=3)
    _patch_the_language_once_a_launch()


def _addresses_of(tensor):
    if tensor.numel() == 0:
        return range(0)
    last = sum(
        (size - 1) * stride
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return range(
        tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()
    )


def _tag_arguments():
    convert = interpreter._implicit_cvt

    def tagged(argument):
        converted = convert(argument)
        if isinstance(argument, torch.Tensor):
            converted.handle.attr["bounds"] = _addresses_of(argument)
        return converted

    interpreter._implicit_cvt = tagged


def _pass_tag_on(name, operand):
    create = getattr(Builder, name)

    def tagged(builder, *operands):
        result = create(builder, *operands)
        if "bounds" in operands[operand].attr:
            result.attr["bounds"] = operands[operand].attr["bounds"]
        return result

    setattr(Builder, name, tagged)


def _check_access(name, pointers, mask):
    access = getattr(Builder, name)

    def checked(builder, *operands):
        addresses = operands[pointers].data
        bounds = operands[pointers].attr["bounds"]
        used = addresses[
            np.broadcast_to(operands[mask].data, addresses.shape).astype(bool)
        ]
        if used.size and (used.min() < bounds.start or used.max() >= bounds.stop):
            first = int(used.min()) - bounds.start
            last = int(used.max()) - bounds.start
            raise IndexError(
                f"out of bounds: bytes {first} to {last} "
                f"of an argument of {len(bounds)}"
            )
        return access(builder, *operands)

    setattr(Builder, name, checked)


def _patch_the_language_once_a_launch():
    """The interpreter does it anew at each call of a helper, which would take most of
    the tests' time.
    """
    patch = interpreter._patch_lang
    launch = interpreter.GridExecutor.__call__
    patched = set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)
        return None

    def launch_afresh(executor, *arguments, **options):
        patched.clear()
        return launch(executor, *arguments, **options)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch_afresh
