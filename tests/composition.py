"""Spares Hydra work that changes no result. Most tests of a command compose its settings anew."""

import pickle
import sys
from functools import cache
from io import TextIOWrapper

import omegaconf
from hydra._internal import defaults_list
from hydra._internal.hydra import Hydra
from omegaconf import OmegaConf


def compose_sooner(patch):
    _compose_once(patch)
    _parse_each_text_once(patch)
    _list_choices_only_for_interpolations(patch)
    patch.setattr(omegaconf.base, "parse", cache(omegaconf.base.parse))  # An interpolation's syntax tree.


def _compose_once(patch):
    """Hydra composes each command's settings a second time, only to see whether they ask for a sweep."""
    get_mode = Hydra.get_mode

    def if_it_may_differ(*given, **named):
        may_differ = any(each.lstrip("+").startswith(("hydra", "-")) for each in sys.argv[1:])
        return get_mode(*given, **named) if may_differ else None

    patch.setattr(Hydra, "get_mode", if_it_may_differ)


def _parse_each_text_once(patch):
    """Hydra parses every config file for every command. It changes the result, so it gets a copy."""
    load, parsed = OmegaConf.load, {}

    def load_or_copy(file):
        if not isinstance(file, TextIOWrapper):
            return load(file)
        text = file.read()
        if text not in parsed:
            file.seek(0)
            parsed[text] = pickle.dumps(load(file))
        return pickle.loads(parsed[text])

    patch.setattr(OmegaConf, "load", staticmethod(load_or_copy))


def _list_choices_only_for_interpolations(patch):
    """For each list of defaults, Hydra makes a config of all choices that only an interpolation reads."""
    create = defaults_list._create_interpolation_map

    def if_it_is_read(overrides, defaults, self_added):
        is_read = any(each.is_interpolation() for each in defaults)
        return create(overrides, defaults, self_added) if is_read else None

    patch.setattr(defaults_list, "_create_interpolation_map", if_it_is_read)
