"""Which config and which settings a command line has. `show` has two forms, and every other verb one."""

import re
import sys
from collections.abc import Collection
from dataclasses import fields

from flashbev_det.settings.schema import Config
from flashbev_det.settings.show import ShowTraining
from flashbev_det.settings.verbs import VERBS, Train


def form_of(verb: str) -> tuple[str, type]:
    """The config's name and the settings' class. This is decided before Hydra reads the command line."""
    if verb == "show" and any(re.match(r"\+*(experiment\b|data\.augment)", each) for each in sys.argv[1:]):
        return "show_training", ShowTraining
    return verb, VERBS[verb][0]


def own_keys(schema: type, config: Config, typed: Collection[str] = ()) -> Config:
    """Without the other keys of training that `show` inherits. A `typed` one stays, to be refused."""
    if schema is not ShowTraining:
        return config
    foreign = {each.name for each in fields(Train)} - {each.name for each in fields(schema)}
    foreign -= {name.partition(".")[0] for name in typed}
    return {name: value for name, value in config.items() if name not in foreign}
