"""Opens an annotation's XML safely, and hands it to the reader of the tool that wrote it."""

import io
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import iterparse

from histoaudit.core.errors import InputError
from histoaudit.study.asap import asap_drawing
from histoaudit.study.drawings import MAX_VERTICES, Drawing, bad_file
from histoaudit.study.imagescope import imagescope_drawing

MAX_NESTING = 20
LAYER_PARTS = ("Attributes", "Regions", "Plots", "InputAnnotationId")
FORMATS = "ImageScope's or ASAP's XML, or QuPath's GeoJSON"


def xml_drawing(path: Path, data: bytes) -> Drawing:
    root = _parsed(path, data)
    if root.tag == "ASAP_Annotations":
        return asap_drawing(path, root)
    # HALO shares ImageScope's root tag, and would otherwise read as a slide without outlines.
    tool = "HALO" if root.find("Annotation/Regions/Region/Vertices/V") is not None else "another tool"
    if root.tag != "Annotations" or tool == "HALO" or any(layer.tag != "Annotation" for layer in root) or _strays(root):
        raise bad_file(path, f"is from {tool}. Export it as {FORMATS}.")
    return imagescope_drawing(path, root)


def _strays(root: Element) -> bool:
    """Whether the layers have no regions, but hold something that ImageScope's do not."""
    return root.find(".//Region") is None and any(part.tag not in LAYER_PARTS for part in root.iterfind("*/*"))


def _parsed(path: Path, data: bytes) -> Element:
    if data.count(b"<") > 2.1 * MAX_VERTICES:
        raise InputError(f"{path}: has over {MAX_VERTICES:,} vertices. Simplify its outlines.", "too_large")
    try:
        # Entities are declared before the root, so only that far is read by the safe parser, which is slow.
        next(iterparse(io.BytesIO(data), ["start"]))
        root = ElementTree.fromstring(data)
    except DefusedXmlException:
        raise bad_file(path, "declares XML entities, which are refused. Remove them.") from None
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise bad_file(path, f"is not {FORMATS} ({error}). Export it again.") from None
    if root.find("/".join("*" * MAX_NESTING)) is not None:
        raise InputError(f"{path}: is nested over {MAX_NESTING} deep. Check that it is the right file.", "too_large")
    return root
