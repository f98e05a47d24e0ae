"""What tiling may read of the archive."""

import pytest

from histoaudit.core.archive import archived_address
from histoaudit.core.errors import InputError
from histoaudit.core.settings import Settings
from histoaudit.tiling.sources import AllowedSlides


def test_a_tenants_folder_may_be_a_link_but_no_part_of_a_slide_leads_to_another_tenants(tmp_path):
    for name in ("disk/own.svs", "archive/south/1.png"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "archive/north").symlink_to(tmp_path / "disk")
    (tmp_path / "archive/east/tiles").mkdir(parents=True)
    (tmp_path / "archive/east/tiles/1.png").symlink_to(tmp_path / "archive/south/1.png")
    allowed = AllowedSlides(settings := Settings(archive=str(tmp_path / "archive")))

    assert allowed.find(archived_address(settings, "north", "own.svs"), "north").parts[0].name == "own.svs"
    with pytest.raises(InputError) as refused:
        allowed.find(archived_address(settings, "east", "tiles"), "east")
    assert refused.value.reason == "path_not_allowed"
