"""Keeps a model's compiled frame whole, so that a later start need not even trace the model.

With only Inductor's caches, tracing would be most of that start.
"""

import hashlib
import inspect
import io
import logging
import pickle
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import flashbev_det
import flashbev_ops
from flashbev_det.deploy.compiled import source_version
from flashbev_det.outputs import replacing

log = logging.getLogger(__name__)


def compiled_call(model: nn.Module, *arguments: Any) -> Callable[[], Any]:
    """`model(*arguments)`, compiled as one graph. The file lies in Inductor's cache, and is trusted like it.

    torch calls its way to store a traced function experimental. So wherever that fails, we compile anew.
    """
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    try:
        path = Path(cache_dir(), "frames", _key(model, arguments))
        function = _load(path) or _compile_and_save(path, model, arguments)
    except Exception as error:
        log.info("The traced model cannot be kept for the next start: %s", str(error).partition("\n")[0])
        function = torch.compile(_call, fullgraph=True, dynamic=False)
    return partial(function, model, arguments)


def _call(model: nn.Module, arguments: tuple[Any, ...]) -> Any:
    return model(*arguments)


def _key(model: nn.Module, arguments: tuple[Any, ...]) -> str:
    """A hash of what a trace may depend on. It stands in for torch's guards, which do not load reliably."""
    versions = torch.__version__, source_version(flashbev_det), source_version(flashbev_ops)
    backends = torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.allow_tf32
    modes = torch.is_grad_enabled(), torch.is_autocast_enabled(), torch.are_deterministic_algorithms_enabled()
    description = _Description(content := io.BytesIO())
    description.fast = True  # Else the bytes would depend on which equal objects are the same one.
    description.dump((model, arguments, versions, backends, modes))
    return hashlib.sha256(content.getvalue()).hexdigest()[:32]


class _Description(pickle.Pickler):
    """Writes every attribute of a model, but of a tensor only its layout. Nothing ever reads this back."""

    def persistent_id(self, value: Any) -> str | None:
        if isinstance(value, Tensor):
            return repr((value.shape, value.stride(), value.dtype, value.device, value.requires_grad))
        if isinstance(value, torch.fx.GraphModule):
            return value.code
        return repr(sorted(map(repr, value))) if isinstance(value, set | frozenset) else None


def _load(path: Path) -> Any:
    """None if there is no usable file, or if any of the code that was traced has changed since."""
    try:
        with path.open("rb") as file:
            function: Any = torch.compiler.load_compiled_function(file)
        sources = {each.module: each.content for each in function.source_info().inlined_sources}
        is_current = all(inspect.getsource(import_module(name)) == text for name, text in sources.items())
    except Exception as error:  # It is missing, damaged, or of another GPU.
        log.debug("%s is not used: %r", path, error)
        return None
    return function if is_current else None


def _compile_and_save(path: Path, model: nn.Module, arguments: tuple[Any, ...]) -> Any:
    with torch._dynamo.config.patch(enable_aot_compile=True):
        options: Any = {"guard_filter_fn": torch.compiler.skip_all_guards_unsafe}
        compiled: Any = torch.compile(_call, fullgraph=True, dynamic=False, options=options)
        function = compiled.aot_compile(((model, arguments), {}))
    path.parent.mkdir(exist_ok=True)
    with replacing(path) as unfinished:
        function.save_compiled_function(str(unfinished))
    return function
