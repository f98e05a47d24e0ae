import h5py
import numpy as np
import pytest

from histoaudit.core.errors import InputError
from histoaudit.study.feature_files import read_feature_file
from tests.support.bags import write_clam, write_stamp, write_trident

FEATURES = np.arange(12).reshape(3, 4) / 4
CORNERS = np.array([[0, 0], [1024, 0], [3072, 2048]])
MPP = 0.25


def read(path, tile_level0_px=None):
    return read_feature_file(path, MPP, tile_level0_px)


def test_each_tool_gives_the_same_tiles_in_level_0_pixels(tmp_path):
    files = [
        read(write_trident(tmp_path / "t.h5", FEATURES, CORNERS, 1024)),
        read(write_clam(tmp_path / "c.h5", FEATURES, CORNERS), 1024),
        read(write_stamp(tmp_path / "s.h5", FEATURES, CORNERS * MPP, unit="um", tile_size_um=256.0, tile_size_px=224)),
        read(write_stamp(tmp_path / "s2.h5", FEATURES, CORNERS * MPP, unit="um", tile_size=256.0)),
    ]

    assert [each.tool for each in files] == ["TRIDENT", "CLAM", "STAMP", "STAMP"]
    for each in files:
        assert (each.corners_level0.tolist(), each.side_level0_px) == (CORNERS.tolist(), 1024)
        np.testing.assert_array_equal(each.features, FEATURES)


def test_tiles_of_another_size_are_another_kind_but_another_scan_is_not(tmp_path):
    def trident(name, side_level0_px, **attributes):
        with h5py.File(path := write_trident(tmp_path / name, FEATURES, CORNERS, side_level0_px), "a") as file:
            file["coords"].attrs.update(attributes)
        return read(path).kind

    small, large = (read(write_stamp(tmp_path / "s.h5", FEATURES, CORNERS, tile_size_um=um)).kind for um in (128, 256))

    assert small != large
    assert trident("40x.h5", 512) == trident("20x.h5", 256, patch_size=256, level0_magnification=20)
    assert trident("40x.h5", 512) != trident("10x.h5", 1024, patch_size=256, target_magnification=10)


def linked(path):
    write_clam(other := path.with_name("other.h5"), FEATURES, CORNERS)
    with h5py.File(path, "w") as file:
        file["features"], file["coords"] = h5py.ExternalLink(other, "features"), CORNERS


def vast(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("features", (1 << 30, 1024), "f4", chunks=True)


@pytest.mark.parametrize(
    ("write", "reason"),
    [
        (lambda path: write_clam(path, FEATURES, CORNERS), "no_tile_size"),
        (lambda path: write_stamp(path, FEATURES, CORNERS), "unknown_unit"),
        (lambda path: write_stamp(path, FEATURES, CORNERS, tile_size_um=256, feat_type="slide"), "not_tile_features"),
        (lambda path: write_trident(path, FEATURES[0], CORNERS, 8), "not_tile_features"),
        (lambda path: write_trident(path, FEATURES * np.nan, CORNERS, 8), "not_a_number"),
        (lambda path: write_trident(path, FEATURES, CORNERS[:2], 8), "bad_coordinates"),
        (lambda path: write_trident(path, FEATURES, CORNERS * 0, 8), "bad_coordinates"),
        (lambda path: write_trident(path, FEATURES, -CORNERS, 8), "bad_coordinates"),
        (lambda path: write_trident(path, FEATURES[:0], CORNERS[:0], 8), "no_tiles"),
        (lambda path: path.write_bytes(write_clam(path, FEATURES, CORNERS).read_bytes()[:900]), "unreadable_features"),
        (linked, "linked_features"),
        (vast, "too_large"),
    ],
)
def test_a_file_that_could_mislead_is_refused_by_name(tmp_path, write, reason):
    write(path := tmp_path / "slide.h5")

    with pytest.raises(InputError, match=r"slide\.h5") as caught:
        read(path)

    assert caught.value.reason == reason


@pytest.mark.parametrize(("mpp", "reason"), [(None, "no_pixel_size"), (MPP / 2, "bad_coordinates")])
def test_microns_need_the_true_pixel_size(tmp_path, mpp, reason):
    path = write_stamp(tmp_path / "s.h5", FEATURES, CORNERS * MPP, unit="um", tile_size_um=64.0)

    with pytest.raises(InputError) as caught:
        read_feature_file(path, mpp, None, slide_px=(4096, 3072))

    assert caught.value.reason == reason
