"""Loads the kernels into Triton's interpreter, and spares it work that changes no result."""

import importlib
import os
from dataclasses import replace

import numpy as np


def load_interpreted_kernels():
    """Triton decides at import whether to interpret. Afterwards the variable only tells our ops to use
    the kernels on a CPU, which the `kernel_device` fixture does for single tests.
    """
    os.environ["TRITON_INTERPRET"] = "1"
    importlib.import_module("flashbev_ops.lowlevel")
    del os.environ["TRITON_INTERPRET"]

    import triton.language as tl
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)  # It would ignore what it finds.
    _patch_the_language_once(interpreter.InterpretedFunction)
    _reduce_xor_in_numpy(interpreter.ReduceOps)
    _look_up_each_dtype_once(interpreter)
    _describe_each_shape_once(tl.tensor, tl.block_type)


def _patch_the_language_once(function):
    """The interpreter would patch it anew in every helper call."""
    call, patched = function.__call__, set()

    def call_patching_once(self, *args, **kwargs):
        if self.fn.__module__ in patched:
            return self.rewrite()(*args, **kwargs)
        patched.add(self.fn.__module__)
        return call(self, *args, **kwargs)

    function.__call__ = call_patching_once


def _reduce_xor_in_numpy(reduction):
    """`tl.sort` is made of these reductions, which the interpreter would take one element at a time."""
    generic = reduction.generic_reduce

    def reduce(self, tensors):
        if self.combine_fn.fn.__name__ != "_xor_combine":
            return generic(self, tensors)
        result = np.bitwise_xor.reduce(tensors[0].handle.data, self.axis, keepdims=self.keep_dims)
        return [self.to_tensor(result, tensors[0].dtype)]

    reduction.generic_reduce = reduce


def _look_up_each_dtype_once(interpreter):
    """The interpreter would build its table of NumPy's types for every value."""
    look_up, known = interpreter._get_np_dtype, {}

    def remembered(kind):
        if kind.name not in known:
            known[kind.name] = look_up(kind)
        return known[kind.name]

    interpreter._get_np_dtype = remembered


def _describe_each_shape_once(tensor, block_type):
    """Every value and its type would check their shape and wrap its sizes, which outlasts the arithmetic."""
    make_tensor, make_type, tensors, types = tensor.__init__, block_type.__init__, {}, {}

    def init_tensor(self, handle, type):
        if type.name not in tensors:
            make_tensor(self, None, type)
            tensors[type.name] = vars(self).copy()
        vars(self).update(tensors[type.name], handle=handle, type=type, dtype=type.scalar)

    def init_type(self, element_ty, shape):
        key = element_ty.name, repr(list(shape))
        if key not in types:
            make_type(self, element_ty, shape)
            types[key] = vars(self).copy()
        vars(self).update(types[key], element_ty=element_ty)

    tensor.__init__, block_type.__init__ = init_tensor, init_type
