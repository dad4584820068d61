"""New processes are forked after one import of the product, which spares each of them about five seconds.

They have the real kernels, and not the interpreter's.
"""

import multiprocessing
import os
import runpy
import sys

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["flashbev_det.cli.train", "nuscenes.eval.detection.evaluate"])


def run_file(path, *arguments):
    """Does `python PATH ARGUMENTS` in this process, which should be a forked one."""
    sys.argv[:] = map(str, (path, *arguments))
    runpy.run_path(path, run_name="__main__")


def output_of(folder, path, *arguments):
    """Returns what `python PATH ARGUMENTS` prints. It must succeed."""
    files = folder / "stdout", folder / "stderr"
    process = CONTEXT.Process(target=_redirected, args=(dict(os.environ), files, path, *arguments))
    process.start()
    try:
        process.join()
    finally:
        process.kill()
    assert process.exitcode == 0, files[1].read_text()
    return files[0].read_text()


def _redirected(environment, files, *command):
    os.environ.update(environment)
    for descriptor, path in enumerate(files, 1):
        with path.open("w") as file:
            os.dup2(file.fileno(), descriptor)
    run_file(*command)
