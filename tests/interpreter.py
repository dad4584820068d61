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

    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)  # It would ignore what it finds.
    _patch_the_language_once(interpreter.InterpretedFunction)
    _reduce_xor_in_numpy(interpreter.ReduceOps)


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
