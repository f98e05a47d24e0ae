"""Damage is refused, never read as glass; and what is past a limit is refused at once."""

import json
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image

from histoaudit.core import slide_files
from histoaudit.core.errors import SlideError
from histoaudit.imaging import damage
from histoaudit.imaging.slides import open_slide, read_header
from histoaudit.phantom.files import write_svs
from tests.support import slides
from tests.support.needs import shared
from tests.support.slides import edited, skin, write_aperio, write_generic, write_ome

WRITERS = {
    "svs": lambda path, pixels, **options: write_aperio(path, [pixels], **options),
    "tif": write_generic,
    "ome.tif": write_ome,
}
STORED = [
    *(("svs", codec) for codec in ("jpeg", "aperio_jp2000_rgb")),
    *(("tif", codec) for codec in ("jpeg", "zlib", "lzw")),
    *(("ome.tif", codec) for codec in ("jpeg", "jpeg2000", "zlib", "lzw", "zstd")),
]
PARTS = {"all": (0, 1), "second half": (0.5, 1), "all but the ends": (0.1, 0.98)}
UNDER_A_CAP = """
import json, resource, sys, time
resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9,) * 2)
from histoaudit.core.errors import SlideError
from histoaudit.imaging.slides import open_slide
for path in sys.argv[1:]:
    start = time.monotonic()
    try:
        with open_slide(path) as slide:
            slide.read(0, 0, 0, 16, 16)
    except SlideError as error:
        print(json.dumps([path, error.reason, time.monotonic() - start < 5]))
"""


@pytest.fixture(scope="module")
def tissue():
    return skin(256, 256)


def whole(path):
    with open_slide(path) as slide:
        return slide.read(0, 0, 0, slide.width_px, slide.height_px)


def erase(path, offset, length, part=(0, 1)):
    start, end = (offset + int(share * length) for share in part)
    with edited(path) as data:
        data[start:end] = bytes(end - start)


def stored_tile(path, number):
    with tifffile.TiffFile(path) as tiff:
        return tiff.pages.first.dataoffsets[number], tiff.pages.first.databytecounts[number]


def retag(path, **values):
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        for name, value in values.items():
            tiff.pages.first.tags[name].overwrite(value)
    return path


def assert_refused(path):
    with pytest.raises(SlideError, match="cannot be read") as refused:
        whole(path)
    assert refused.value.reason == "unreadable_slide"


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize(("ending", "codec"), STORED)
def test_an_erased_tile_is_refused_in_every_codec(ending, codec, part, tissue, tmp_path):
    path = WRITERS[ending](tmp_path / f"a.{ending}", tissue, compression=codec)
    assert np.abs(whole(path) - tissue.astype(int)).mean() < 8

    erase(path, *stored_tile(path, 1), PARTS[part])

    assert_refused(path)


@pytest.mark.parametrize(("ending", "codec"), [*STORED, ("tif", None), ("ome.tif", None)])
def test_a_file_cut_short_or_a_tile_without_its_length_is_refused(ending, codec, tissue, tmp_path):
    cut, lost = (WRITERS[ending](tmp_path / f"{name}.{ending}", tissue, compression=codec) for name in "ab")
    cut.write_bytes(cut.read_bytes()[: stored_tile(cut, 3)[0] + 1000])
    retag(lost, TileByteCounts=[stored_tile(lost, number)[1] * (number != 1) for number in range(4)])

    assert_refused(cut)
    assert_refused(lost)


@pytest.mark.parametrize("part", PARTS)
def test_an_erased_tile_of_a_real_jpeg2000_slide_is_refused(part, tmp_path):
    (path := tmp_path / "a.svs").write_bytes(shared("slides/TCGA-5P-A9K0-01Z-00-DX1_2.svs").read_bytes())

    erase(path, *stored_tile(path, 0), PARTS[part])

    assert_refused(path)


@pytest.mark.parametrize("codec", ["jpeg", "jpeg2000"])
def test_an_erased_dicom_frame_is_refused(codec, tissue, tmp_path):
    path, _ = slides.write_dicom(tmp_path, tissue, codec=codec)

    erase(path, path.stat().st_size - 5000, 4900)

    assert_refused(path)


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("codec", ["jpeg", "zlib"])
def test_an_erased_leica_tile_is_refused(codec, part, tmp_path):
    path = slides.write_leica(tmp_path / "a.scn", skin(), compression=codec)
    whole(path)

    erase(path, *stored_tile(path, 1), PARTS[part])

    assert_refused(path)


def test_erased_rows_of_an_ndpi_are_refused(tmp_path):
    (path := tmp_path / "a.ndpi").write_bytes(shared("slides/test3-TRITC 2 (560).ndpi").read_bytes())
    with tifffile.TiffFile(path) as tiff, edited(path) as data:
        tag = tiff.pages.first.tags[65434].offset
        data[tag : tag + 2] = (65431).to_bytes(2, "little")  # no longer fluorescence

    erase(path, stored_tile(path, 100)[0] + 100, 4096)

    assert_refused(path)


def test_a_slide_with_only_its_header_left_is_not_taken_for_a_plain_image(tissue, tmp_path):
    write_svs(path := tmp_path / "slide.svs", tissue, 0.5)
    path.write_bytes(path.read_bytes()[:3000])

    with pytest.raises(SlideError, match="cut short") as refusal:
        read_header(path)

    assert refusal.value.reason == "unreadable_slide"


def test_a_flat_jpeg_that_is_all_zeros_by_right_is_not_damage(tmp_path):
    Image.new("RGB", (1024, 1024), "white").save(path := tmp_path / "a.jpg", optimize=True)
    assert damage.LOST_SECTOR in path.read_bytes()

    damage.check_jpegs_within(path)

    assert whole(path).min() == 255


def test_a_glance_does_not_search_the_whole_file(tissue, tmp_path):
    path, _ = slides.write_dicom(tmp_path, tissue)
    erase(path, path.stat().st_size - 5000, 4900)

    with open_slide(path) as slide:
        slide.skip_damage_search()
        np.testing.assert_array_equal(slide.read(0, 0, 0, 32, 32), tissue[:32, :32])


@pytest.mark.parametrize("codec", ["jpeg", "png"])
def test_an_erased_mirax_tile_is_refused(codec, tissue, tmp_path):
    path = slides.write_mirax(tmp_path / "a.mrxs", tissue, codec=codec)
    whole(path)

    erase(tmp_path / "a" / "Data0000.dat", 1000, 5000)

    assert_refused(path)


@pytest.mark.parametrize(("name", "options"), [("a.jpg", {}), ("a.png", {}), ("a.tif", {"compression": "jpeg"})])
def test_a_damaged_plain_image_is_refused(name, options, tissue, tmp_path):
    Image.fromarray(tissue).save(path := tmp_path / name, **options)
    np.testing.assert_array_equal(whole(path), np.asarray(Image.open(path)))

    erase(path, 0, path.stat().st_size, (0.3, 0.8))

    assert_refused(path)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("ending", ["svs", "ome.tif", "dcm"])
def test_any_damage_to_a_header_gives_pixels_or_a_reason(ending, tissue, tmp_path):
    path = tmp_path / f"a.{ending}"
    path = slides.write_dicom(tmp_path, tissue)[0] if ending == "dcm" else WRITERS[ending](path, tissue)
    sound, rng, refused = path.read_bytes(), np.random.default_rng(0), 0
    for _ in range(150):
        data = np.frombuffer(sound, np.uint8).copy()
        data[rng.integers(1500 if ending == "dcm" else 400, size=2)] = rng.integers(256, size=2)
        path.write_bytes(data)
        try:
            with open_slide(path) as slide:
                assert slide.read(0, 0, 0, min(slide.width_px, 99), min(slide.height_px, 99)).shape[2] == 3
        except SlideError:
            refused += 1
    assert 0 < refused < 150


def test_what_is_past_a_limit_is_refused_within_five_seconds_and_two_gigabytes(tissue, tmp_path):
    def claiming(name, **tags):
        return retag(WRITERS[name.partition(".")[2]](tmp_path / name, tissue), **tags)

    Image.fromarray(tissue).save(png := tmp_path / "a.png")
    with edited(png) as data:
        data[16:24] = struct.pack(">2I", 60_000, 60_000)
        data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with (huge := tmp_path / "huge.svs").open("wb") as file:
        file.truncate(slide_files.MAX_SLIDE_BYTES + 1)
    with tifffile.TiffWriter(pages := tmp_path / "pages.svs") as tiff:
        for _ in range(1002):
            tiff.write(tissue[:16, :16], tile=(16, 16), description="Aperio", metadata=None)
    tifffile.tiffcomment(wordy := write_ome(tmp_path / "wordy.ome.tif", tissue), "<OME>" + " " * 2**25 + "</OME>")
    paths = [
        claiming("wide.svs", ImageWidth=2_000_001),
        claiming("tall.tif", ImageLength=2**31),
        claiming("tiles.svs", TileWidth=60_000, TileLength=60_000),
        claiming("tiles.ome.tif", TileWidth=60_000, TileLength=60_000),
        *(png, huge, pages, wordy),
    ]

    done = subprocess.run([sys.executable, "-c", UNDER_A_CAP, *paths], capture_output=True, text=True, check=True)

    huge.unlink()
    assert [json.loads(line) for line in done.stdout.splitlines()] == [[str(path), "too_large", True] for path in paths]


def test_a_folder_of_too_many_files_is_refused(tissue, tmp_path, monkeypatch):
    folder = slides.write_tile_folder(tmp_path / "tiles", [tissue[:16, :16]] * 4)
    monkeypatch.setattr(slide_files, "MAX_FOLDER_FILES", 3)

    with pytest.raises(SlideError, match="over 3 files"):
        read_header(folder)
