import pytest
from helpers import writable_copy


@pytest.fixture
def tables(world, tmp_path):
    """The folder of tables of a copy that shares the world's sensor files."""
    folder = writable_copy(world / "v1.0-trainval", tmp_path / "root/v1.0-trainval")
    for name in ("samples", "sweeps"):
        (folder.parent / name).symlink_to(world / name)
    return folder
