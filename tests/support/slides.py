"""Small files in the scanners' formats, written from the formats' descriptions around known pixels."""

import io
import struct
from contextlib import contextmanager

import imagecodecs
import numpy as np
import openslide
import pandas as pd
import pydicom
import tifffile
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate

from histoaudit.imaging.codec import encode
from tests.support.needs import shared

TILE_PX = 128
LEICA = """<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
<collection sizeX="1000000" sizeY="1000000"><image><device model="test" version="1"/><pixels sizeX="512" sizeY="512">
<dimension sizeX="512" sizeY="512" r="0" ifd="0"/></pixels>
<view sizeX="256000" sizeY="256000" offsetX="320000" offsetY="192000"/><scanSettings>
<objectiveSettings><objective>20</objective></objectiveSettings><illuminationSettings>
<illuminationSource>brightfield</illuminationSource></illuminationSettings></scanSettings></image></collection></scn>"""
PHILIPS = """<?xml version="1.0"?><DataObject ObjectType="DPUfsImport">
<Attribute Name="PIM_DP_SCANNED_IMAGES" PMSVR="IDataObjectArray"><Array><DataObject ObjectType="DPScannedImage">
<Attribute Name="PIM_DP_IMAGE_TYPE" PMSVR="IString">WSI</Attribute>
<Attribute Name="DICOM_PIXEL_SPACING" PMSVR="IDoubleArray">"0.0005" "0.0005"</Attribute>
<Attribute Name="PIIM_PIXEL_DATA_REPRESENTATION_SEQUENCE" PMSVR="IDataObjectArray"><Array>
<DataObject ObjectType="PixelDataRepresentation">
<Attribute Name="DICOM_PIXEL_SPACING" PMSVR="IDoubleArray">"0.0005" "0.0005"</Attribute></DataObject>
</Array></Attribute></DataObject></Array></Attribute></DataObject>"""
VENTANA = """<EncodeInfo Ver="2"><SlideStitchInfo>
<ImageInfo AOIScanned="1" Width="128" Height="128" NumRows="4" NumCols="4" Pos-X="0" Pos-Y="0">{joints}</ImageInfo>
</SlideStitchInfo><AoiOrigin><AOI0 OriginX="0" OriginY="0"/></AoiOrigin></EncodeInfo>"""
MIRAX = """[GENERAL]
SLIDE_ID = 0123
SLIDE_TYPE = SLIDE_TYPE_{light}
IMAGENUMBER_X = 12
IMAGENUMBER_Y = 8
OBJECTIVE_MAGNIFICATION = 20
CameraImageDivisionsPerSide = 1
[HIERARCHICAL]
INDEXFILE = Index.dat
HIER_COUNT = 1
HIER_0_NAME = Slide zoom level
HIER_0_COUNT = 1
HIER_0_VAL_0_SECTION = LEVEL_0
NONHIER_COUNT = 1
NONHIER_0_NAME = Scan data layer
NONHIER_0_COUNT = 1
NONHIER_0_VAL_0 = ScanDataLayer_ScanMap
[DATAFILE]
FILE_COUNT = 1
FILE_0 = Data0000.dat
[LEVEL_0]
IMAGE_CONCAT_FACTOR = 0
IMAGE_FORMAT = {codec}
IMAGE_FILL_COLOR_BGR = 0
DIGITIZER_WIDTH = 128
DIGITIZER_HEIGHT = 128
OVERLAP_X = 0
OVERLAP_Y = 0
MICROMETER_PER_PIXEL_X = 0.5
MICROMETER_PER_PIXEL_Y = 0.5
"""
SCANNED_ORIGIN_PX = 640, 384  # of the Leica and MIRAX files


def skin(width=512, height=512, corner=(1000, 1900)):
    """Real H&E at 0.5 um, all tissue."""
    with openslide.OpenSlide(shared("slides/CMU-1-Small-Region.svs")) as slide:
        return np.array(slide.read_region(corner, 0, (width, height)).convert("RGB"))


def reduced(pixels, factor):
    return np.asarray(Image.fromarray(pixels).reduce(factor))


def stored_tiles(pixels):
    rows, columns = (range(0, side, TILE_PX) for side in pixels.shape[:2])
    return {(x, y): np.ascontiguousarray(pixels[y : y + TILE_PX, x : x + TILE_PX]) for y in rows for x in columns}


def write_tiff(path, levels, description=None, **options):
    options = {"tile": (TILE_PX, TILE_PX), "compression": "zlib", "photometric": "rgb", "metadata": None} | options
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for number, pixels in enumerate(levels):
            tiff.write(pixels, description=description, subfiletype=int(number > 0), **options)
    return path


def write_aperio(path, levels, mpp=0.5, power="20", **options):
    return write_tiff(path, levels, f"Aperio Image Library\nsynthetic|AppMag = {power}|MPP = {mpp}", **options)


def write_generic(path, pixels, **options):
    return write_tiff(path, [pixels], resolution=(20_000, 20_000), resolutionunit="CENTIMETER", **options)


def write_leica(path, pixels, description=LEICA, **options):
    return write_tiff(path, [pixels], description, resolution=(20_000, 20_000), resolutionunit="CENTIMETER", **options)


def write_philips(path, pixels):
    return write_tiff(path, [pixels], PHILIPS, software="Philips DP v1.0")


def write_ventana(path, pixels):
    """Its tiles are numbered as a snake from the bottom left. They overlap by nothing."""
    joint = '<TileJointInfo Confidence="100" Direction="{}" Tile1="{}" Tile2="{}" OverlapX="0" OverlapY="0"/>'
    stitching = VENTANA.format(joints=joint.format("RIGHT", 1, 2) + joint.format("UP", 4, 5))
    pages = {"Label Image": '<iScan Magnification="20" ScanRes="0.5"/>', "level=0 mag=20 quality=90": stitching}
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for description, xmp in pages.items():
            options = {"description": description, "extratags": [(700, "B", len(xmp), xmp.encode())]}
            tiff.write(pixels, tile=(TILE_PX, TILE_PX), compression="zlib", metadata=None, **options)
    return path


def write_mirax(path, pixels, light="BRIGHTFIELD", codec="png"):
    data, entries = b"", b""
    for (x, y), tile in stored_tiles(pixels).items():
        column, row = ((at + origin) // TILE_PX for at, origin in zip((x, y), SCANNED_ORIGIN_PX, strict=True))
        image = encode(tile, codec)
        entries += struct.pack("<4i", row * 12 + column, len(data), len(image), 0)
        data += image
    root = len(start := b"01.020123") + 8
    index = start + struct.pack("<7i", root, root, root + 4, 0, root + 12, len(entries) // 16, 0) + entries
    path.write_bytes(b"preview")
    (folder := path.with_suffix("")).mkdir()
    (folder / "Slidedat.ini").write_text(MIRAX.format(light=light, codec=codec.upper()))
    (folder / "Index.dat").write_bytes(index)
    (folder / "Data0000.dat").write_bytes(data)
    return path


def write_ome(path, pixels, factors=(), size=0.5, unit="µm", **options):
    options = {"tile": (TILE_PX, TILE_PX), "compression": "zlib", "photometric": "rgb"} | options
    metadata = {f"PhysicalSize{axis}{end}": value for axis in "XY" for end, value in (("", size), ("Unit", unit))}

    def arranged(level):
        return np.moveaxis(level, 2, 0) if options.get("planarconfig") == "separate" else level

    with tifffile.TiffWriter(path, ome=True) as tiff:
        tiff.write(arranged(pixels), subifds=len(factors) or None, metadata=metadata if size else {}, **options)
        for factor in factors:
            tiff.write(arranged(reduced(pixels, factor)), subfiletype=1, **options)
    return path


def write_dicom(folder, pixels, name="a", codec="jpeg2000", light=None):
    """Two levels, a file each, under a real file's header. Returns their paths."""
    folder.mkdir(exist_ok=True)
    paths = [folder / f"{name}{factor}.dcm" for factor in (1, 2)]
    for factor, path in enumerate(paths, start=1):
        level, file = reduced(pixels, factor), pydicom.dcmread(shared("slides/dicom_two_files/boxes_0.dcm"))
        tiles = stored_tiles(level).values()
        file.SeriesInstanceUID = uid.generate_uid(entropy_srcs=[name])
        file.SOPInstanceUID = file.file_meta.MediaStorageSOPInstanceUID = uid.generate_uid(entropy_srcs=[path.name])
        file.ImageType = ["DERIVED", "PRIMARY", "VOLUME", "NONE" if factor == 1 else "RESAMPLED"]
        file.TotalPixelMatrixRows, file.TotalPixelMatrixColumns = level.shape[:2]
        file.Rows, file.Columns, file.NumberOfFrames = TILE_PX, TILE_PX, len(tiles)
        file.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].PixelSpacing = [0.0005 * factor] * 2
        if light:
            file.OpticalPathSequence[0].IlluminationTypeCodeSequence[0].CodeMeaning = light
        if codec == "jpeg":
            frames = [imagecodecs.jpeg8_encode(tile, level=95, subsampling="422") for tile in tiles]
            file.PhotometricInterpretation = "YBR_FULL_422"
        else:
            frames = [imagecodecs.jpeg2k_encode(tile, codecformat="j2k", reversible=True, mct=False) for tile in tiles]
            file.file_meta.TransferSyntaxUID = uid.JPEG2000Lossless
        file.PixelData = encapsulate(list(map(bytes, frames)))
        file.save_as(path)
    return paths


def write_tile_folder(folder, tiles, suffix=".png"):
    folder.mkdir(parents=True)
    for number, tile in enumerate(tiles):
        Image.fromarray(tile).save(folder / f"tile_{number}{suffix}")
    return folder


def tiles_in(table):
    return {
        (row.x, row.y): np.asarray(Image.open(io.BytesIO(row.image))) for row in pd.read_parquet(table).itertuples()
    }


@contextmanager
def edited(path):
    data = bytearray(path.read_bytes())
    yield data
    path.write_bytes(data)
