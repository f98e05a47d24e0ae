"""Every format gives the pixels that were put in it, or an independent reader's, or is refused with its cause."""

import csv
import io
import re
from xml.etree import ElementTree

import imagecodecs
import numpy as np
import openslide
import pandas as pd
import pydicom
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms
from pydicom.encaps import generate_frames

from histoaudit.api import InputError, tile_slides
from histoaudit.core.errors import SlideError
from histoaudit.imaging.resolution import pixel_size
from histoaudit.imaging.slides import open_slide, read_header
from histoaudit.tiling import shares
from histoaudit.tiling.grid import plan_grid
from tests.support import slides
from tests.support.drawings import geojson, square
from tests.support.needs import shared
from tests.support.slides import reduced, skin, tiles_in, write_aperio, write_ome

EXACT = {"stain": "none", "encoding": "png"}
FLUORESCENCE = "test3-TRITC 2 (560).ndpi"
REAL = [
    "CMU-1-Small-Region.svs",
    "TCGA-CR-7395-01A-01-TS1.svs",
    "TCGA-5P-A9K0-01Z-00-DX1_1.svs",
    "TCGA-5P-A9K0-01Z-00-DX1_2.svs",
    "dicom_camelyon_jpeg/camelyon_jpeg.dcm",
    "dicom_camelyon_jpeg2000/camelyon_jpeg2000.dcm",
    "OS-1-detail.ome.tif",
    "boxes.tiff",
    "small.svs",
    "dicom_two_files/boxes_0.dcm",
    "dicom_two_files/boxes_1.dcm",
]


@pytest.fixture(scope="module")
def index():
    return {row["file"]: row for row in csv.DictReader(shared("slides/index.csv").read_text().splitlines())}


@pytest.fixture(scope="module")
def tissue():
    return skin()


def whole(address):
    with open_slide(address) as slide:
        return slide.read(0, 0, 0, slide.width_px, slide.height_px)


def refusal(address):
    with pytest.raises(SlideError) as refused:
        whole(address)
    return refused.value.reason, str(refused.value)


def dicom_pixels(path):
    file = pydicom.dcmread(path)
    frames = generate_frames(file.PixelData, number_of_frames=file.NumberOfFrames)
    is_rgb_jpeg = file.PhotometricInterpretation == "RGB" and "2000" not in file.file_meta.TransferSyntaxUID.name
    tiles = [
        imagecodecs.jpeg8_decode(frame, colorspace="RGB") if is_rgb_jpeg else np.array(Image.open(io.BytesIO(frame)))
        for frame in frames
    ]
    across = -(-file.TotalPixelMatrixColumns // file.Columns)
    rows = [np.hstack(tiles[start : start + across]) for start in range(0, len(tiles), across)]
    return np.vstack(rows)[: file.TotalPixelMatrixRows, : file.TotalPixelMatrixColumns]


def test_no_real_file_is_left_untested(index):
    assert set(index) == {*REAL, FLUORESCENCE}


@pytest.mark.parametrize("name", REAL)
def test_a_real_file_gives_another_readers_pixels_and_the_listed_header(name, index):
    path, row = shared(f"slides/{name}"), index[name]
    level_file = path.with_name(path.name.replace("boxes_1", "boxes_0"))  # the other is the thumbnail

    header = read_header(path)

    assert [header.width_px, header.height_px, len(header.downsamples)] == [
        int(row[key]) for key in ("width", "height", "levels")
    ]
    assert header.stated_mpp == (pytest.approx((float(row["mpp"]),) * 2, rel=1e-3) if row["mpp"] else None)
    assert header.objective_power == (float(row["objective"]) if row["objective"] else None)
    expected = dicom_pixels(level_file) if path.suffix == ".dcm" else tifffile.imread(path, key=0)
    assert np.abs(whole(path).astype(int) - expected).max() <= 1


def test_the_real_fluorescence_scan_is_refused_by_its_header():
    with pytest.raises(SlideError, match=r"fluorescence.*TRITC") as refused:
        read_header(shared(f"slides/{FLUORESCENCE}"))

    assert refused.value.reason == "not_brightfield"


def test_without_its_filter_tag_the_ndpi_is_read_and_then_refused_as_dark(tmp_path):
    (path := tmp_path / "a.ndpi").write_bytes(shared(f"slides/{FLUORESCENCE}").read_bytes())
    with tifffile.TiffFile(path) as tiff, slides.edited(path) as data:
        expected, tag = tiff.pages[2].asarray(), tiff.pages.first.tags[65434].offset
        data[tag : tag + 2] = (65431).to_bytes(2, "little")

    with open_slide(path) as slide:
        assert np.abs(slide.read(0, 0, 2, 992, 1216).astype(int) - expected).max() <= 1
    with pytest.raises(InputError, match="dark all over"):
        tile_slides([path], tmp_path / "out", mpp=2.0, size_px=128, stain="none")
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize("codec", ["jpeg", "lzw", None])
def test_a_generic_tiff_gives_openslides_pixels(codec, tissue, tmp_path):
    path = slides.write_generic(tmp_path / "a.tif", tissue, compression=codec)

    with openslide.OpenSlide(path) as oracle:
        np.testing.assert_array_equal(whole(path), oracle.read_region((0, 0), 0, (512, 512)).convert("RGB"))


def test_tissue_on_a_black_fill_is_not_taken_for_fluorescence(tmp_path):
    Image.fromarray(np.pad(skin(), ((0, 512), (0, 512), (0, 0)))).save(tmp_path / "a.png")

    (tiled,) = tile_slides([tmp_path / "a.png"], tmp_path, slide_mpp=0.5)

    assert tiled.tiles_by_status == {"kept": 1, "low_contrast": 3}


@pytest.mark.parametrize(
    ("name", "write", "origin_px"),
    [
        ("a.scn", slides.write_leica, slides.SCANNED_ORIGIN_PX),
        ("a.mrxs", slides.write_mirax, slides.SCANNED_ORIGIN_PX),
        ("a.tiff", slides.write_philips, (0, 0)),
        ("a.bif", slides.write_ventana, (0, 0)),
        ("a.tif", slides.write_generic, (0, 0)),
        ("a.ome.tif", write_ome, (0, 0)),
        ("series", lambda folder, pixels: slides.write_dicom(folder, pixels)[1], (0, 0)),
        ("series", lambda folder, pixels: slides.write_dicom(folder, pixels)[0].parent, (0, 0)),
    ],
)
def test_each_format_gives_the_tiles_put_in_it_and_unscanned_areas_give_none(name, write, origin_px, tissue, tmp_path):
    path = write(tmp_path / name, tissue)

    (tiled,) = tile_slides([path], tmp_path / "out", size_px=128, **EXACT)

    expected = {(x + origin_px[0], y + origin_px[1]): tile for (x, y), tile in slides.stored_tiles(tissue).items()}
    np.testing.assert_equal(tiles_in(tiled.table), expected)
    assert set(tiled.tiles_by_status) == ({"kept", "background"} if any(origin_px) else {"kept"})
    assert read_header(path).origin_px == origin_px


def test_qupaths_outlines_land_on_the_tissue_of_a_slide_with_bounds(tissue, tmp_path):
    (outline := tmp_path / "a.geojson").write_text(geojson([("Tumor", square(0, 0, 128))]))

    (tiled,) = tile_slides([slides.write_mirax(tmp_path / "a.mrxs", tissue)], tmp_path, size_px=128, annotation=outline)

    inside = pd.read_parquet(tiled.table).query("label == 'Tumor'")
    assert list(zip(inside["x"], inside["y"], strict=True)) == [slides.SCANNED_ORIGIN_PX]


def test_a_leica_header_that_would_crash_openslide_is_refused(tissue, tmp_path):
    path = slides.write_leica(tmp_path / "a.scn", tissue, re.sub("<objective>.*</objective>", "", slides.LEICA))

    assert "objective" in refusal(path)[1]


def test_a_mirax_file_without_its_folder_says_so(tmp_path):
    (tmp_path / "a.mrxs").write_bytes(b"preview")

    assert "folder of the same name" in refusal(tmp_path / "a.mrxs")[1]


@pytest.fixture(
    scope="module",
    params=[
        {},
        {"compression": "lzw", "predictor": True, "tile": None, "rowsperstrip": 48},
        {"compression": None, "planarconfig": "separate"},
        {"compression": "jpeg"},
        {"compression": "jpeg", "tile": None, "rowsperstrip": 64},
        {"compression": "jpeg2000"},
    ],
    ids=str,
)
def ome_pyramid(request, tmp_path_factory):
    path = write_ome(tmp_path_factory.mktemp("ome") / "a.ome.tif", skin(501, 403), (2, 4), **request.param)
    levels = [tifffile.imread(path, level=level) for level in range(3)]
    return path, [level if level.shape[2] == 3 else np.moveaxis(level, 0, 2) for level in levels]


@given(st.integers(0, 2), st.integers(0, 130), st.integers(0, 110), st.integers(1, 200), st.integers(1, 200))
def test_any_region_of_an_ome_pyramid_equals_tifffiles(ome_pyramid, level, x, y, width, height):
    path, levels = ome_pyramid
    padded, left, top = np.pad(levels[level], ((0, 300), (0, 300), (0, 0)), constant_values=255), x << 2, y << 2

    with open_slide(path) as slide:
        region = slide.read(left, top, level, width, height)

    assert slide.downsamples == (1, 2, 4)
    np.testing.assert_array_equal(region, padded[top >> level :, left >> level :][:height, :width])


@pytest.mark.parametrize(
    ("size", "unit", "mpp"),
    [
        (0.25, "µm", 0.25),
        (250, "nm", 0.25),
        (0.00025, "mm", 0.25),
        (2.5e-7, "m", 0.25),
        (1, "pixel", None),
        (0, "", None),
    ],
)
def test_an_ome_pixel_size_is_read_in_its_unit(size, unit, mpp, tissue, tmp_path):
    header = read_header(write_ome(tmp_path / "a.ome.tif", tissue, size=size, unit=unit))

    assert header.stated_mpp == (pytest.approx((mpp, mpp)) if mpp else None)


def test_transparent_and_unwritten_parts_of_an_ome_tiff_are_white(tissue, tmp_path):
    clear = np.dstack([tissue, np.full((512, 512), 255, np.uint8)])
    clear[384:] = 0
    tiles = (tile if y < 384 else None for (_, y), tile in slides.stored_tiles(tissue).items())
    tifffile.imwrite(
        tmp_path / "sparse.ome.tif", tiles, shape=tissue.shape, dtype="uint8", tile=(128, 128), compression="zlib"
    )

    for path in (write_ome(tmp_path / "clear.ome.tif", clear), tmp_path / "sparse.ome.tif"):
        np.testing.assert_array_equal(whole(path), np.vstack([tissue[:384], np.full((128, 512, 3), 255)]))


@pytest.mark.parametrize(("name", "mpp", "usable"), [("label", 0.5, True), ("", 20, True), ("scene 2", 0.5, False)])
def test_the_scan_is_found_among_an_ome_tiffs_images_but_never_chosen_from_two(name, mpp, usable, tissue, tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.ome.tif") as tiff:
        tiff.write(tissue[:300], metadata={"Name": name, "PhysicalSizeX": mpp})
        tiff.write(tissue, metadata={"PhysicalSizeX": 0.5})

    assert (whole(path) == tissue).all() if usable else refusal(path)[0] == "several_images"


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "axes", "cause"),
    [
        ("a.ome.tif", (64, 64, 3), "uint16", "YXS", "uint16 pixels"),
        ("a.ome.tif", (3, 64, 64), "uint8", "CYX", "3 separate channels"),
        ("a.ome.tif", (7, 64, 64), "uint8", "CYX", "7 separate channels"),
        ("a.ome.tif", (64, 64), "uint8", "YX", "1 separate channel"),
        ("a.ome.tif", (2, 64, 64, 3), "uint8", "ZYXS", "2 focal planes"),
        ("a.tif", (64, 64, 3), "uint16", "YXS", "16-bit pixels"),
        ("a.tif", (5, 64, 64), "uint8", "CYX", "grey pages"),
    ],
)
def test_what_is_not_one_brightfield_picture_is_refused(name, shape, dtype, axes, cause, tmp_path):
    photometric = "rgb" if "S" in axes else "minisblack"
    tifffile.imwrite(
        tmp_path / name, np.ones(shape, dtype), tile=(32, 32), photometric=photometric, metadata={"axes": axes}
    )

    assert cause in refusal(tmp_path / name)[1]


def test_declared_fluorescence_is_refused(tissue, tmp_path):
    mirax = slides.write_mirax(tmp_path / "a.mrxs", tissue, "FLUORESCENCE")
    dicom, _ = slides.write_dicom(tmp_path / "series", tissue, light="Epifluorescence illumination")

    assert refusal(mirax)[0] == refusal(dicom)[0] == "not_brightfield"


def test_entities_in_ome_metadata_are_never_expanded(tissue, tmp_path):
    xml = tifffile.tiffcomment(path := write_ome(tmp_path / "a.ome.tif", tissue, unit="um"))
    entity = xml.replace("<OME ", '<!DOCTYPE OME [<!ENTITY size "0.5">]><OME ').replace('"0.5" ', '"&size;" ')
    assert ElementTree.fromstring(entity).find(".//{*}Pixels").get("PhysicalSizeX") == "0.5"
    tifffile.tiffcomment(path, entity)

    assert "DTDForbidden" in refusal(path)[1]


def test_20x_and_40x_scans_of_one_tissue_give_the_same_tiles(tissue, tmp_path):
    at_40x = tissue.repeat(2, 0).repeat(2, 1)
    paths = [
        write_aperio(tmp_path / "20x.svs", [tissue, reduced(tissue, 4)], 0.5),
        write_aperio(tmp_path / "40x.svs", [at_40x, reduced(at_40x, 4), reduced(at_40x, 16)], 0.25, "40"),
        write_ome(tmp_path / "ome.tif", at_40x, (2, 4), size=0.25),
    ]

    for tiled in tile_slides(paths, tmp_path, size_px=128, **EXACT):
        np.testing.assert_equal(list(tiles_in(tiled.table).values()), list(slides.stored_tiles(tissue).values()))


def test_the_measured_pixel_size_decides_and_not_the_nominal_magnification(tissue, tmp_path):
    for mpp, power, side_px in ((0.263, "40", 243), (0.2325, "20", 275)):
        header = read_header(write_aperio(tmp_path / "a.svs", [tissue], mpp, power))

        assert plan_grid(header, pixel_size(header, None), 128, 0.5).side_level0_px == side_px


@pytest.mark.parametrize(("mpp", "reason"), [(0.027, "bad_pixel_size"), ("", "no_pixel_size"), (0, "no_pixel_size")])
def test_a_missing_or_implausible_pixel_size_names_the_override_which_works(mpp, reason, tissue, tmp_path):
    path = write_aperio(tmp_path / "a.svs", [tissue], mpp, "40")

    with pytest.raises(InputError, match=r"'mpp' column.*--slide-mpp") as refused:
        tile_slides([path], tmp_path, size_px=128)

    assert refused.value.reason == reason
    assert tile_slides([path], tmp_path, size_px=128, slide_mpp=0.25)[0].tiles_by_status == {"kept": 4}


def test_a_level_a_little_over_four_times_smaller_is_used_and_places_stay_in_level_0(tmp_path, monkeypatch):
    monkeypatch.setattr(shares, "BLOCK_SIDE_PX", 128)
    pixels = np.tile(skin(), (3, 3, 1))[:1283, :1283]
    marked = reduced(pixels[:1280, :1280], 4) // np.uint8([1, 2, 1])  # so that the level tells on itself
    path = write_aperio(tmp_path / "a.svs", [pixels, marked])

    (tiled,) = tile_slides([path], tmp_path, size_px=64, mpp=2.0, **EXACT)

    assert 4 < read_header(path).downsamples[1] < 4.01
    tiles = tiles_in(tiled.table)
    assert set(tiles) == {(x, y) for x in range(0, 1280, 256) for y in range(0, 1280, 256)}
    for (x, y), tile in tiles.items():
        within_a_pixel = [marked[y // 4 - down :, x // 4 - across :][:64, :64] for down in (0, 1) for across in (0, 1)]
        assert any(np.array_equal(tile, each) for each in within_a_pixel)


def test_an_objective_power_with_decimals_is_read(tissue, tmp_path):
    assert read_header(write_aperio(tmp_path / "a.svs", [tissue], 0.25, "40.000000")).objective_power == 40


def test_a_colour_profile_is_noted_and_never_applied(tissue, tmp_path):
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    red, blue = profile.index(b"rXYZ"), profile.index(b"bXYZ")
    profile[red], profile[blue] = profile[blue], profile[red]
    applied = ImageCms.profileToProfile(Image.fromarray(tissue), io.BytesIO(profile), ImageCms.createProfile("sRGB"))
    assert np.abs(np.asarray(applied, int) - tissue).mean() > 5
    Image.fromarray(tissue).save(tmp_path / "a.png", icc_profile=bytes(profile))
    paths = [
        tmp_path / "a.png",
        write_aperio(tmp_path / "b.svs", [tissue], iccprofile=bytes(profile)),
        write_ome(tmp_path / "c.ome.tif", tissue, iccprofile=bytes(profile)),
    ]

    for tiled in tile_slides(paths, tmp_path, slide_mpp=0.5, **EXACT):
        np.testing.assert_array_equal(tiles_in(tiled.table)[0, 0], tissue)
        assert "icc_profile" not in Image.open(io.BytesIO(pd.read_parquet(tiled.table)["image"][0])).info
        assert read_header(tiled.slide).has_colour_profile
