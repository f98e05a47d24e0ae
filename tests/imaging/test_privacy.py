"""What a slide's file holds beside the tissue stays in the file."""

import imagecodecs
import numpy as np
import openslide
import pydicom
import pytest
import tifffile
from pydicom.encaps import encapsulate

from histoaudit.api.services import serve
from histoaudit.core.client import Client
from histoaudit.core.errors import SlideError
from histoaudit.core.settings import Settings
from histoaudit.core.store import digest_of
from histoaudit.imaging.slides import open_slide
from histoaudit.tiling import sources
from histoaudit.v1.common_pb2 import TileRecipe
from histoaudit.v1.tiling_pb2 import SlideSource, TileSlideRequest
from tests.support import slides
from tests.support.sharing import everything_in

MARKER = "Zq7marker"
MACRO = """<image><pixels sizeX="256" sizeY="256"><dimension sizeX="256" sizeY="256" r="0" ifd="1"/></pixels>
<view sizeX="1000000" sizeY="1000000" offsetX="0" offsetY="0"/><scanSettings>
<objectiveSettings><objective>0.6</objective>
</objectiveSettings><illuminationSettings><illuminationSource>brightfield</illuminationSource></illuminationSettings>
</scanSettings></image></collection>"""


@pytest.fixture(scope="module")
def tissue():
    return slides.skin()


def erase_page(path, number):
    """Whatever decodes it now fails."""
    with tifffile.TiffFile(path) as tiff:
        start, size = tiff.pages[number].dataoffsets[-1], tiff.pages[number].databytecounts[-1]
    with slides.edited(path) as data:
        data[start : start + size] = bytes(size)
    return path


def ventana(folder, tissue):
    return erase_page(slides.write_ventana(folder / "a.bif", tissue), 0)


def leica(folder, tissue):
    description = slides.LEICA.replace("</collection>", MACRO)
    return erase_page(slides.write_tiff(folder / "a.scn", [tissue, tissue[:256, :256]], description), 1)


def aperio(folder, tissue):
    path = slides.write_aperio(folder / "a.svs", [tissue])
    for description in ("Aperio\nthumbnail", "Aperio\nlabel 256x256"):
        tifffile.imwrite(
            path,
            tissue[:256, :256],
            description=description,
            metadata=None,
            compression="zlib",
            subfiletype=1,
            append=True,
        )
    return erase_page(path, 2)


def dicom(folder, tissue):
    level, label = slides.write_dicom(folder / "series", tissue)
    file = pydicom.dcmread(label)
    file.ImageType, file.NumberOfFrames = ["ORIGINAL", "PRIMARY", "LABEL", "NONE"], 1
    file.TotalPixelMatrixRows = file.TotalPixelMatrixColumns = slides.TILE_PX
    file.PixelData = encapsulate([bytes(imagecodecs.jpeg2k_encode(tissue[:128, :128], codecformat="j2k"))[:2000]])
    file.save_as(label)
    return level


@pytest.mark.parametrize("write", [aperio, ventana, leica, dicom])
def test_a_label_or_macro_image_is_not_decoded(write, tissue, tmp_path):
    path = write(tmp_path, tissue)
    with openslide.OpenSlide(path) as reference:
        assert {"label", "macro"} & set(reference.associated_images)

    with open_slide(path) as slide:
        np.testing.assert_array_equal(slide.read(*slide.origin_px, 0, 128, 128), tissue[:128, :128])


def test_a_label_alone_is_not_taken_for_the_scan(tissue, tmp_path):
    tifffile.imwrite(tmp_path / "a.ome.tif", tissue, photometric="rgb", metadata={"Name": "label image"})

    with pytest.raises(SlideError, match="only a photograph"), open_slide(tmp_path / "a.ome.tif"):
        pass


def test_a_marker_in_names_and_headers_reaches_neither_store_nor_log(tissue, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(sources, "REMEMBER_FROM_BYTES", 0)
    caplog.set_level("INFO", "histoaudit")
    (folder := tmp_path / MARKER).mkdir()
    header = f"Aperio Image Library\n{MARKER} Q=1|MPP = 0.5|Filename = {MARKER}|User = {MARKER}|ScanScope ID = SS1"
    svs = slides.write_tiff(folder / f"{MARKER}.svs", [tissue], header)
    for path in (series := slides.write_dicom(folder / "series", tissue, MARKER)):
        file = pydicom.dcmread(path)
        file.PatientName = file.PatientID = file.AccessionNumber = file.ContainerIdentifier = MARKER
        file.save_as(path)
    settings = Settings(store=str(tmp_path / "store"), slide_roots=[str(folder)])

    with serve(["tiling"], "127.0.0.1:0", settings) as address, Client({"tiling": address}) as client:
        for path in (svs, series[0]):
            client.call(
                TileSlideRequest(slide=SlideSource(path=str(path)), recipe=TileRecipe(size_px=256, stain="none"))
            )

    stored = everything_in(tmp_path / "store")
    assert MARKER not in stored + str([vars(record) for record in caplog.records])
    assert "aperio SS1" in stored
    part = sources.find_slide(svs).parts[0]
    assert len(list(tmp_path.glob("store/local/digests/*"))) == 2
    assert digest_of([[part.address, part.size_bytes, part.version]]) not in stored
