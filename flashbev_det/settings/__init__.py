"""Every setting is a typed field of a dataclass, with its limits and the description that `--help` prints.

Nothing here imports torch, so that the command line can answer a mistake at once. The files in `configs`
hold the values. A default here is what a config file or a checkpoint without that key means.
"""
