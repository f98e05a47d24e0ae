"""What can be known of the images without building them. test_images.py builds some."""

import functools
import re
import sys
import tomllib
from importlib.metadata import packages_distributions, requires

import grimp
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from histoaudit.core.settings import SERVICES
from tests.support.dockerfile import targets
from tests.support.needs import ROOT

TARGETS = targets()
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
ENTRIES = {name: f"histoaudit.{name}.servicer" for name in (*SERVICES, "gateway")}
ENTRIES |= {"worker": "histoaudit.worker.process", "torchserve": "histoaudit.inference.torchserve.handler"}
NEVER_REACHED = {"gateway": {"pydicom"}}  # it shares a module with the search for a slide's files, but opens none


@pytest.fixture(scope="module")
def graph():
    """With the imports inside functions, which a service reaches only in the middle of some call."""
    roots = PYPROJECT["tool"]["importlinter"]["root_packages"]
    return grimp.build_graph(*roots, include_external_packages=True, exclude_type_checking_imports=True, cache_dir=None)


@functools.cache
def needed_by(name, extra):
    if name == "histoaudit":
        project = PYPROJECT["project"]
        return list(map(Requirement, project["optional-dependencies"][extra] if extra else project["dependencies"]))
    stated = map(Requirement, requires(name) or ())
    return [each for each in stated if not each.marker or each.marker.evaluate({"extra": extra})]


def installed_with(extras):
    found, waiting = set(), {("histoaudit", extra) for extra in ("", *extras)}
    while waiting:
        found.add(pair := waiting.pop())
        waiting |= {(canonicalize_name(each.name), x) for each in needed_by(*pair) for x in ("", *each.extras)} - found
    return {name for name, _ in found}


@functools.cache
def providers():
    return {module: set(map(canonicalize_name, names)) for module, names in packages_distributions().items()}


@pytest.mark.parametrize("name", ENTRIES)
def test_an_image_has_every_library_that_its_service_may_import_and_torch_only_if_it_does(graph, name):
    imported = {each.partition(".")[0] for each in graph.find_upstream_modules(ENTRIES[name])}
    imported -= {"histoaudit", *sys.stdlib_module_names, *NEVER_REACHED.get(name, ())}
    installed = installed_with(TARGETS[name].extras)

    assert {module for module in imported if not providers()[module] & installed} == set()
    assert ("torch" in installed) == ("torch" in imported) == (TARGETS[name].base == "torch")


def test_make_images_builds_every_target_and_none_runs_as_root():
    listed = re.search(r"(?m)^IMAGES \?= (.*)", (ROOT / "Makefile").read_text())[1].split()

    assert set(listed) == set(TARGETS) == {*ENTRIES, "prefect"}
    assert {stage.last("USER") for stage in TARGETS.values()} == {"10001:10001"}
    assert all(stage.last("HEALTHCHECK") for stage in TARGETS.values())
