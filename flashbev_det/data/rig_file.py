"""The YAML or JSON in which people describe their sensors."""

import json
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import yaml

from flashbev_det.errors import UserError, require

_MAX_BYTES = 2**18
_MAX_VALUES = 1_000_000
_MAPPING = yaml.SafeLoader.DEFAULT_MAPPING_TAG


class _TextLoader(yaml.SafeLoader):
    """Leaves every value as text, so that a camera may be called `no` or `01`."""

    yaml_implicit_resolvers: ClassVar = {"<": yaml.SafeLoader.yaml_implicit_resolvers["<"]}  # type: ignore[misc]

    def compose_mapping_node(self, anchor: Any) -> Any:
        node = super().compose_mapping_node(anchor)
        _unique((key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        return node

    def compose_document(self) -> Any:
        """Refuse aliases of aliases, by which a few lines can stand for billions of values."""

        @cache
        def size(node: yaml.Node) -> int:
            if isinstance(node, yaml.MappingNode):
                return 1 + sum(size(key) + size(value) for key, value in node.value)
            return 1 + sum(map(size, node.value)) if isinstance(node, yaml.SequenceNode) else 1

        document = super().compose_document()
        require(size(document) <= _MAX_VALUES, f"its aliases stand for over {_MAX_VALUES:,} values")
        return document


# This is how coefficients look when they are pasted from a file that OpenCV wrote.
_TextLoader.add_constructor("tag:yaml.org,2002:opencv-matrix", _TextLoader.yaml_constructors[_MAPPING])


def parse_rig_file(path: Path, kind: str = "rig file") -> Any:
    """The content of an existing file, which is JSON if its name ends so. YAML's values all stay text."""
    require(path.stat().st_size <= _MAX_BYTES, f"{path} is over {_MAX_BYTES // 1024} KiB, so it is no {kind}")
    try:
        if path.suffix.lower() == ".json":
            return json.loads(path.read_bytes(), object_pairs_hook=_unique)
        return yaml.load(path.read_bytes(), _TextLoader)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path}: it cannot be parsed: {error}") from error


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A repeated key, as from a forgotten dash, would silently lose a camera."""
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        require(key not in mapping, f"the key {key} stands twice in one place")
        mapping[key] = value
    return mapping
