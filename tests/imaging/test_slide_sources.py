"""DICOM series, folders of tiles and slides on S3, from the slide table to the tiling service."""

import gc
import multiprocessing
import os
import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from histoaudit.api import InputError, propose_regions, segment_nuclei, tile_slides
from histoaudit.api.services import connect
from histoaudit.core import s3_place
from histoaudit.core.errors import SlideError, StoreError, UnavailableError
from histoaudit.core.messages import to_message
from histoaudit.core.recipes import DEFAULT_REFERENCE, TileRecipe
from histoaudit.core.s3 import s3_client
from histoaudit.core.settings import Settings, load_settings
from histoaudit.core.slide_copies import DiskBudget, LocalCopy
from histoaudit.core.slide_files import find_slide
from histoaudit.core.stages import read_manifest
from histoaudit.core.tables import get_table
from histoaudit.imaging import macenko
from histoaudit.imaging.reference import to_stains
from histoaudit.imaging.slides import open_slide, read_header
from histoaudit.study.cohort import REGION_COLUMNS, SLIDE_COLUMNS, regions_from, slides_from
from histoaudit.study.tables import read_table
from histoaudit.tiling.sources import slide_digest
from histoaudit.v1 import common_pb2
from histoaudit.v1.tiling_pb2 import SlideSource, TileSlideRequest
from histoaudit.viewer.finished_run import SlideFile
from tests.support import slides
from tests.support.needs import histoaudit, shared
from tests.support.slides import skin, tiles_in, write_aperio, write_dicom, write_tile_folder
from tests.support.tissue_study import write_outline

EXACT = {"stain": "none", "encoding": "png"}
FACTS = ("width_px", "height_px", "origin_px", "downsamples", "stated_mpp", "objective_power", "scanner", "tile_files")


@pytest.fixture(scope="module")
def tissue():
    return skin()


@pytest.fixture(scope="module")
def tiles(tissue):
    return list(slides.stored_tiles(tissue).values())[:11]


@pytest.fixture
def scratch(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(folder := tmp_path_factory.mktemp("t")))
    return lambda: [each for each in folder.glob("histoaudit-*") if not (each / "files" / "grpc").exists()]


@pytest.fixture
def upload(s3_settings, monkeypatch):
    """Copies a folder's files to the bucket, and returns the address that they lie under."""
    bucket = s3_settings.pop("store").split("/")[2]
    for name, value in s3_settings.items():
        monkeypatch.setenv(f"HISTOAUDIT_{name.upper()}", value)

    def put(folder, prefix="lab"):
        for path in filter(Path.is_file, folder.rglob("*")):
            s3_client("", load_settings()).fput_object(bucket, f"{prefix}/{path.relative_to(folder)}", str(path))
        return f"s3://{bucket}/{prefix}"

    return put


@pytest.fixture
def fetched(monkeypatch):
    """The bytes of each piece that comes from the server."""
    sizes, chunks = [], s3_place.S3Place.chunks
    monkeypatch.setattr(s3_place.S3Place, "chunks", lambda *given: [sizes.append(len(c)) or c for c in chunks(*given)])
    return sizes


def cohort(folder, names, **columns):
    table = pd.DataFrame({"slide": names, "patient": [f"p{number}" for number in range(len(names))], **columns})
    table.to_csv(folder / "slides.csv", index=False)
    return slides_from(read_table(folder / "slides.csv", SLIDE_COLUMNS))


def digest(store, address):
    with closing(LocalCopy(find_slide(address))) as copy:
        return slide_digest(store, copy)


def request(address, mpp=None, **recipe):
    message = to_message(TileRecipe(size_px=128, **recipe), common_pb2.TileRecipe)
    return TileSlideRequest(slide=SlideSource(path=str(address), mpp=mpp), recipe=message)


def service(tmp_path, *roots):
    return connect(Settings(store=str(tmp_path / "store"), slide_roots=os.pathsep.join(map(str, roots))))


def test_a_series_has_one_digest_that_follows_every_file_of_it_and_no_other(tissue, store, tmp_path):
    full, half = write_dicom(tmp_path / "d", tissue)
    before = digest(store, full)

    assert digest(store, half) == digest(store, tmp_path / "d") == before
    other, _ = write_dicom(tmp_path / "d", tissue[::-1], "b")
    half = half.rename(half.with_name("IM0"))
    assert digest(store, half) == before != digest(store, other)
    with open_slide(other) as slide:
        np.testing.assert_array_equal(slide.read(0, 0, 0, 512, 512), tissue[::-1])
    with slides.edited(half) as data:
        data[-100] ^= 1
    assert digest(store, full) != before
    with pytest.raises(SlideError, match="several DICOM series"):
        read_header(tmp_path / "d")


def test_two_rows_of_one_series_cannot_go_to_two_folds(tmp_path):
    real = shared("slides/dicom_two_files")
    shutil.copy(real / "boxes_1.dcm", tmp_path / "elsewhere")

    for second in (real / "boxes_1.dcm", real, "elsewhere"):
        with pytest.raises(InputError, match=r"line 3.*are one slide") as refused:
            cohort(tmp_path, [real / "boxes_0.dcm", second])
        assert refused.value.reason == "repeated_slide"
    assert len(cohort(tmp_path, [real / "boxes_0.dcm", shared("slides/dicom_camelyon_jpeg")])) == 2


def test_each_file_of_a_folder_is_one_tile_or_is_counted(tiles, tmp_path):
    folder = write_tile_folder(tmp_path / "case", [*tiles[:10], np.full_like(tiles[0], 250)])
    for name in ("Thumbs.db", ".DS_Store", "._tile_0.png", "coords.csv"):
        (folder / name).write_text("x")

    (tiled,) = tile_slides([folder], tmp_path, size_px=128, slide_mpp=0.504, **EXACT)

    assert tiled.tiles_by_status == {"kept": 10, "background": 1}
    assert pd.read_parquet(tiled.table)["file"].tolist() == [f"tile_{number}.png" for number in range(10)]
    np.testing.assert_equal(list(tiles_in(tiled.table).values()), tiles[:10])


def test_a_tile_whose_name_is_not_utf_8_is_kept(tiles, tmp_path):
    folder = write_tile_folder(tmp_path / "case", tiles[:1])
    (folder / "tile_0.png").rename(folder / os.fsdecode("côlon.png".encode("latin-1")))

    (tiled,) = tile_slides([folder], tmp_path, size_px=128, slide_mpp=0.504, **EXACT)

    assert pd.read_parquet(tiled.table)["file"].tolist() == [r"c\xf4lon.png"]


@pytest.mark.parametrize(("size_px", "slide_mpp", "count"), [(64, 0.25, 11), (64, 0.5, 44), (60, 0.2325, 11)])
def test_a_folders_tiles_are_reduced_or_divided_but_never_joined(size_px, slide_mpp, count, tiles, tmp_path):
    folder = write_tile_folder(tmp_path / "case", tiles, ".jpg")

    (tiled,) = tile_slides([folder], tmp_path, size_px=size_px, slide_mpp=slide_mpp, **EXACT)

    assert tiled.tiles_by_status.total() == count
    assert set(pd.read_parquet(tiled.table)["file"].value_counts()) <= {count // 11, count // 11 - 1}


@pytest.mark.parametrize(
    ("spoil", "options", "cause"),
    [
        (None, {"slide_mpp": None}, "states no pixel size"),
        (None, {"size_px": 512}, "Ask for 128 px at 0.5 um"),
        (None, {"size_px": 100}, "Ask for 128 px at 0.5 um"),
        (lambda at: Image.new("RGB", (128, 90)).save(at / "tile_5.png"), {}, "'tile_5.png', which is 128 x 90 px"),
        (lambda at: (at / "tile_5.png").write_bytes(b""), {}, "'tile_5.png', which is not a slide"),
        (lambda at: (at / "tile_20.png").symlink_to("gone"), {}, "'tile_20.png', which cannot be read"),
        (lambda at: (at / "tile_20.gif").touch(), {}, "holds 'tile_20.gif'"),
        (lambda at: (at / "10x").mkdir(), {}, "holds the folder '10x'"),
        (lambda at: [path.unlink() for path in at.iterdir()], {}, "no tiles in it"),
    ],
)
def test_a_folder_that_would_lose_or_distort_a_tile_is_refused(spoil, options, cause, tiles, tmp_path):
    folder = write_tile_folder(tmp_path / "case", tiles)
    if spoil:
        spoil(folder)

    with pytest.raises(InputError, match=cause):
        tile_slides([folder], tmp_path, **{"size_px": 128, "slide_mpp": 0.5} | options)


def test_a_folder_shares_no_tile_with_another_row_and_takes_no_outline_or_region(tiles, tmp_path):
    write_tile_folder(tmp_path / "case", tiles)
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked" / "a.png").symlink_to(tmp_path / "case" / "tile_3.png")
    (tmp_path / "regions.csv").write_text("slide,x,y,width,height\ncase,0,0,9,9\n")

    for second in ("linked", "case/tile_1.png"):
        with pytest.raises(InputError, match="are one slide"):
            cohort(tmp_path, ["case/", second])
    with pytest.raises(InputError, match="no place on a slide"):
        cohort(tmp_path, ["case"], annotation=["regions.csv"])
    with pytest.raises(InputError, match="no place on a slide"):
        regions_from(read_table(tmp_path / "regions.csv", REGION_COLUMNS), cohort(tmp_path, ["case"]))


def test_a_folders_links_may_not_lead_out_of_the_allowed_folders(tiles, tmp_path):
    folder, outside = (write_tile_folder(tmp_path / name, tiles[:2]) for name in ("case", "outside"))
    (folder / "link.png").symlink_to(outside / "tile_0.png")

    with service(tmp_path, folder) as client, pytest.raises(InputError, match="SLIDE_ROOTS"):
        client.call(request(folder, 0.5))


def test_a_fit_per_slide_keeps_a_tile_of_one_stain_in_its_colour_and_records_the_stains(tissue, store, tmp_path):
    pixels, target = tissue.copy(), to_stains(DEFAULT_REFERENCE)
    eosin = np.random.default_rng(0).uniform(0.5, 1.5, (128, 128, 1)) * macenko.fit(tissue).directions[:, 1]
    pixels[:128, :128] = 240 * np.exp(-eosin)
    path = write_aperio(tmp_path / "a.svs", [pixels])

    (per_tile,) = tile_slides([path], tmp_path / "tile", size_px=128)
    (per_slide,) = tile_slides([path], tmp_path, size_px=128, stain="macenko_per_slide", encoding="png")
    with service(tmp_path, path) as client:
        manifest = read_manifest(store, client.call(request(path, stain="macenko_per_slide")).manifest, "tiling")

    assert per_tile.tiles_by_status == {"kept": 15, "stain_fit_failed": 1}
    expected = slides.stored_tiles(macenko.normalise(pixels, target))
    assert max(np.abs(tiles_in(per_slide.table)[at] - tile.astype(int)).max() for at, tile in expected.items()) <= 1
    assert macenko.haematoxylin(tiles_in(per_slide.table)[0, 0], target).mean() < 0.1
    assert set(get_table(store, manifest.objects["grid"], "tile_grid")["stains"]) == {macenko.fit(pixels).packed()}


def test_any_number_of_threads_or_forked_workers_reads_the_same_pixels(tissue, tmp_path):
    def read(slide, number):
        return slide.read(number * 7, number * 5, 0, 200, 200).tobytes()

    def in_child(slide, expected):
        os._exit([read(slide, number) for number in range(40)] != expected)

    for path in (
        write_aperio(tmp_path / "a.svs", [tissue], compression="jpeg"),
        slides.write_ome(tmp_path / "a.tif", tissue),
        write_dicom(tmp_path / "d", tissue)[0],
    ):
        with open_slide(path) as slide, ThreadPoolExecutor(4) as pool:
            threaded = list(pool.map(read, [slide] * 40, range(40)))
        with open_slide(path) as slide:
            assert [read(slide, number) for number in range(40)] == threaded
            children = [
                multiprocessing.get_context("fork").Process(target=in_child, args=(slide, threaded)) for _ in "ab"
            ]
            for child in children:
                child.start()
            assert [child.join(60) or child.exitcode for child in children] == [0, 0]


def test_no_slide_stays_open_after_it_is_tiled_or_refused(tissue, scratch, tmp_path):
    paths = [write_aperio(tmp_path / f"{n}.svs", [np.roll(tissue[:128, :128], n)], n % 2 / 2) for n in range(30)]
    paths += [write_dicom(tmp_path / "d", tissue)[0], slides.write_ome(tmp_path / "a.tif", tissue)]
    gc.disable()
    try:
        with service(tmp_path, tmp_path) as client:
            for path in paths:
                with suppress(SlideError):
                    client.call(request(path))
            held = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    finally:
        gc.enable()

    assert len(list((tmp_path / "store").rglob("manifests/*"))) == 17
    assert not [name for name in held if name.startswith(str(tmp_path))]
    assert not scratch()


def test_remote_slides_of_every_kind_are_their_local_selves(tissue, tiles, upload, scratch, store, tmp_path):
    (folder := tmp_path / "lab").mkdir()
    shutil.copy(shared("slides/TCGA-5P-A9K0-01Z-00-DX1_2.svs"), folder / "a b+ü#1.svs")
    slides.write_ome(folder / "b.ome.tif", tissue, (2,))
    slides.write_mirax(folder / "c.mrxs", tissue)
    slides.write_leica(folder / "d.scn", tissue)
    write_dicom(folder / "dicom", tissue)
    write_dicom(folder / "dicom", tissue[::-1], "b")
    write_tile_folder(folder / "tiles", tiles)
    names = ["a b+ü#1.svs", "b.ome.tif", "c.mrxs", "d.scn", "dicom/a2.dcm", "tiles/", "tiles/tile_1.png"]
    remote = upload(folder)

    with service(tmp_path, remote, folder) as client:
        for name in names:
            there, here = f"{remote}/{name}", folder / name
            first, again = client.call(request(there, 0.5)), client.call(request(here, 0.5))
            assert (first.reused, again.reused, again.manifest) == (False, True, first.manifest), name
            assert [getattr(read_header(there), fact) for fact in FACTS] == [
                getattr(read_header(here), fact) for fact in FACTS
            ]
    assert not scratch()


def test_a_header_costs_a_sliver_and_a_slide_is_downloaded_once_until_it_changes(tissue, upload, fetched, tmp_path):
    (folder := tmp_path / "lab").mkdir()
    large = np.tile(tissue, (4, 4, 1))
    path = write_aperio(folder / "a.svs", [large, slides.reduced(large, 4)], compression=None)
    write_dicom(folder / "d", large, codec="jpeg")
    address = f"{(remote := upload(folder))}/a.svs"

    assert read_header(address).downsamples == (1, 4)
    assert sum(fetched) < 0.03 * path.stat().st_size
    fetched.clear()
    assert read_header(f"{remote}/d").downsamples == (1, 2)
    assert sum(fetched) < 0.2 * find_slide(folder / "d").size_bytes
    fetched.clear()
    with service(tmp_path, remote) as client:
        assert [client.call(request(address, stain="none")).reused for _ in range(2)] == [False, True]
        assert sum(fetched) == path.stat().st_size
        listed = find_slide(address)
        write_aperio(path, [tissue])
        upload(folder)
        assert not client.call(request(address, stain="none")).reused
    with closing(LocalCopy(listed)) as copy, pytest.raises(UnavailableError, match="changed while"):
        copy.paths()


def test_the_service_reads_only_allowed_prefixes(tissue, upload, fetched, tmp_path):
    (folder := tmp_path / "lab").mkdir()
    write_aperio(folder / "a.svs", [tissue])
    allowed, other = upload(folder), upload(folder, "lab2")

    with service(tmp_path, "/", allowed) as client:
        for address in (f"{other}/a.svs", f"{allowed}/../lab2/a.svs"):
            with pytest.raises(InputError, match="SLIDE_ROOTS"):
                client.call(request(address))
        with pytest.raises(SlideError, match="no such file"):
            client.call(request(f"{allowed}/b.svs"))
    assert not fetched


def test_the_commands_and_the_viewer_take_remote_slides(tissue, upload, scratch, store, tmp_path):
    (folder := tmp_path / "lab").mkdir()
    path = write_aperio(folder / "a.svs", [tissue])
    address, out = f"{upload(folder)}/a.svs", tmp_path / "out"
    outline = write_outline(tmp_path / "a.xml", [(0, 0), (512, 0), (512, 512), (0, 512)])
    table = cohort(tmp_path, [address], annotation=[outline])

    done = histoaudit("tile", address, "--out", out, "--stain", "none", "--encoding", "png")
    remote, local = (segment_nuclei([each], tmp_path / name)[0] for each, name in ((address, "r"), (path, "l")))
    regions = propose_regions(tmp_path / "slides.csv", out, side_um=100, size_px=64, count=1)
    viewed = SlideFile(store, address, digest(store, path))

    assert done.returncode == 0, done.stderr
    np.testing.assert_array_equal(tiles_in(out / "a.parquet")[0, 0], tissue)
    assert remote.instances.read_bytes() == local.instances.read_bytes()
    assert regions_from(read_table(regions.file, REGION_COLUMNS), table)["path"].tolist() == [address]
    np.testing.assert_array_equal(viewed.pyramid.piece(0, 0, 0), tissue)
    assert len(scratch()) == 1
    del viewed
    assert not scratch()


def test_a_table_names_what_is_wrong_with_a_remote_slide(upload, tmp_path, monkeypatch):
    remote = upload(tmp_path)

    with pytest.raises(InputError, match=f"line 2.*no such file: {remote}/a.svs"):
        cohort(tmp_path, [f"{remote}/a.svs"])
    with pytest.raises(InputError, match="a path or s3://"):
        cohort(tmp_path, ["gs://bucket/a.svs"])
    monkeypatch.setenv("HISTOAUDIT_S3_SECRET_KEY", "not the secret")
    with pytest.raises(InputError, match="HISTOAUDIT_S3_"):
        cohort(tmp_path, [f"{remote}/a.svs"])
    monkeypatch.delenv("HISTOAUDIT_S3_ENDPOINT")
    with pytest.raises(InputError, match="set HISTOAUDIT_S3_ENDPOINT"):
        cohort(tmp_path, [f"{remote}/a.svs"])


def test_a_download_waits_for_its_share_of_the_disk_and_a_full_disk_is_named(upload, scratch, tmp_path, monkeypatch):
    (tmp_path / "a.svs").write_bytes(bytes(1000))
    files, budget = find_slide(f"{upload(tmp_path)}/a.svs"), DiskBudget(2500)
    first, second, third = (LocalCopy(files, budget) for _ in range(3))
    first.paths(), second.paths()

    (waiting := threading.Thread(target=third.paths)).start()
    waiting.join(0.5)
    assert (waiting.is_alive(), len(scratch())) == (True, 2)
    first.close()
    waiting.join(30)
    assert (waiting.is_alive(), len(scratch())) == (False, 2)
    second.close(), third.close()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2000))
    with closing(LocalCopy(files, DiskBudget(1))) as alone, pytest.raises(StoreError, match="TMPDIR"):
        alone.paths()
