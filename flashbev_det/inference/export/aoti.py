"""A module becomes an AOTInductor package, which names no folder of this computer."""

import errno
import io
import os
import re
import sys
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

import flashbev_ops
from flashbev_det.core.errors import require


def package(module: nn.Module, example: Sequence[Tensor], path: Path) -> Callable[..., Sequence[Tensor]]:
    """Write an AOTInductor package, and load it again."""
    program = torch.export.export(module, tuple(example))
    content = io.BytesIO()  # Python reports a failed write with its cause, which torch's own writer does not.
    try:
        torch._inductor.aoti_compile_and_package(program, package_path=content)
    except Exception as error:
        require("InvalidCxxCompiler" not in repr(error), "format=aoti needs a C++ compiler, such as g++")
        for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):  # The compiler and torch give only the words.
            if os.strerror(code) in str(error):
                raise OSError(
                    code, f"{os.strerror(code)}, here or in torch's folder of compiled files"
                ) from error
        raise
    _write_without_paths(content, path)
    return torch._inductor.aoti_load_package(str(path))


def _write_without_paths(archive: io.BytesIO, path: Path) -> None:
    """Copy a package, with underscores in the place of this computer's folders, which have the user's name.

    The compilers leave them in comments, assertions and debug sections. Each keeps its length, so that no
    offset in a binary moves. The loader looks for a GPU's kernels by their file names alone.
    """
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir  # A slow import.

    packages = [Path(str(each.__file__)).parents[1] for each in (torch, flashbev_ops)]
    packages.append(Path(__file__).parents[3])
    folders = [Path.home(), Path.cwd(), *packages]
    folders += map(Path, [cache_dir(), default_cache_dir(), sys.prefix, sys.base_prefix, *sys.path])
    names = {os.fsencode(form) for each in folders for form in (each.absolute(), each.resolve())}
    # A name as short as /tmp could also be four bytes of the weights.
    longest_first = sorted((name for name in names if len(name) > 4), key=len, reverse=True)
    pattern = re.compile(rb"(?:%b)(?=[/\0\s\"'])" % b"|".join(map(re.escape, longest_first)))
    with zipfile.ZipFile(archive) as source, zipfile.ZipFile(path, "w") as target:
        for member in source.namelist():
            content = pattern.sub(lambda found: b"/".ljust(len(found[0]), b"_"), source.read(member))
            target.writestr(zipfile.ZipInfo(member), content)
