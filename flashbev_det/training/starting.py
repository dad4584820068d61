"""The model that a new run starts with."""

from flashbev_det.building import build_model
from flashbev_det.checkpoints.files import read_checkpoint
from flashbev_det.checkpoints.partial import joined, load_what_fits
from flashbev_det.classes import parse_classes
from flashbev_det.parts import BEVModel
from flashbev_det.settings.model import parts_of
from flashbev_det.settings.schema import Config
from flashbev_det.settings.verbs import Train


def starting_model(settings: Train) -> tuple[BEVModel, list[str]]:
    """The model, and the names of the tensors that `init_partial` found nothing for."""
    config, classes = settings.model, settings.data.classes
    if not settings.starts:
        return build_model(config, classes), []
    start, *others = starts = [read_checkpoint(file) for file in settings.starts]
    if settings.data.sweeps and settings.data.intensity_scale is None:  # The weights have learned one scale.
        settings.data.intensity_scale = next(
            filter(None, (each.data.intensity_scale for each in starts)), None
        )
    if settings.init_partial or others:
        # The download is spared where a checkpoint would replace it anyway.
        is_new = not _backbones(config) <= _backbones([each.config["model"] for each in starts])
        model = build_model(config, classes, pretrained=is_new)
        return model, load_what_fits(joined(starts, model), model, parse_classes(classes))
    model = build_model(config, classes, pretrained=False)
    advice = ". To load only what fits, add init_partial=true"
    if model.box_head is None or parse_classes(classes) == parse_classes(start.data.classes):
        start.load_into(model, advice)
        return model, []
    # Only the head's branches depend on the classes, which are matched by name. All else must fit.
    start.load_into(build_model(config, start.data.classes, pretrained=False), advice)
    return model, load_what_fits(start, model, parse_classes(classes))


def _backbones(model: Config | list[Config]) -> set[str]:
    return {str(node.get("backbone")) for _, node in parts_of(model) if "pretrained" in node}
