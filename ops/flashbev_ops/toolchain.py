"""Triton needs a C toolchain, since it builds the extension that launches kernels at their first call."""

import os
import shutil
import sys
import sysconfig
from functools import cache
from pathlib import Path


class MissingTool(RuntimeError, OSError):
    """Something has to be installed. As an `OSError`, it is a fault of the machine and not of the program."""


@cache
def check_toolchain() -> None:
    """Name the packages to install. Triton's own error for missing headers is a compiler's command line."""
    if not (missing := _missing()):
        return
    try:
        _load_launcher()  # Triton's cache, or a build hook of the user's, may provide it all the same.
    except Exception as error:  # What Triton raises depends on what is missing, and on its version.
        what, debian, fedora, conda = zip(*missing, strict=True)
        raise MissingTool(
            f"Triton needs {' and '.join(what)} to launch the fused kernels. Install with one of:\n"
            f"  apt install {' '.join(debian)}\n"
            f"  dnf install {' '.join(fedora)}\n"
            f"  conda install -c conda-forge {' '.join(conda)}\n"
            "The tensorized ops run without."
        ) from error


def _missing() -> list[tuple[str, str, str, str]]:
    """Look where `triton.runtime.build` does. Return each thing's name and its three packages."""
    missing = []
    chosen = os.environ.get("CC")
    version = "{}.{}".format(*sys.version_info)
    if not any(map(shutil.which, ("gcc", "clang") if chosen is None else (chosen,))):
        compiler = "a C compiler" if chosen is None else f"a C compiler (CC={chosen} is not a program)"
        missing.append((compiler, "build-essential", "gcc", "gcc"))
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    if not (header := Path(sysconfig.get_paths(scheme=scheme)["include"], "Python.h")).is_file():
        packages = f"python{version}-dev", f"python{version}-devel", f"python={version}"
        missing.append((f"Python's headers ({header})", *packages))
    return missing


def _load_launcher() -> object:
    from triton.runtime import driver

    return driver.active
