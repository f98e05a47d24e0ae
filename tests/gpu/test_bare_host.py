"""The GPU's benchmark and tests need nothing but torch, torchvision, numpy, numba, pyarrow and pytest."""

import importlib.metadata
import os
import subprocess
import sys

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.needs import ROOT

SCRIPT = """
import importlib.util, sys
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = classmethod(lambda _, name, *others: None if name in sys.argv[1:] else find(name, *others))
assert not importlib.util.find_spec("pandas")
import pytest
from benchmarks.speed.gpu import main
main("--device cpu --networks shufflenet_v2 --tiles 16 --size-px 64 --threads 1 --turns 2".split())
sys.exit(pytest.main("--noconftest -q -p no:cacheprovider tests/gpu/test_passes.py -k prefetched".split()))
"""


def with_requirements(name):
    try:
        needs = [Requirement(each) for each in importlib.metadata.requires(name) or ()]
    except importlib.metadata.PackageNotFoundError:
        return set()
    always = [each.name for each in needs if not each.marker or each.marker.evaluate({"extra": ""})]
    return {canonicalize_name(name)}.union(*map(with_requirements, always))


def test_the_benchmark_and_the_tests_run_with_every_other_package_blocked():
    allowed = set().union(*map(with_requirements, ("torch", "torchvision", "numpy", "numba", "pyarrow", "pytest")))
    blocked = {
        module
        for module, owners in importlib.metadata.packages_distributions().items()
        if not {*allowed, "histoaudit"} & set(map(canonicalize_name, owners))
    } - {"benchmarks", "tests"}
    assert {"pandas", "pydantic", "grpc", "imagecodecs", "scipy", "safetensors", "captum"} <= blocked
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

    ran = subprocess.run(
        [sys.executable, "-c", SCRIPT, *blocked], capture_output=True, text=True, cwd=ROOT, env=environment
    )

    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert all(f"| {stage} | shufflenet_v2 |" in ran.stdout for stage in ("Training", "Scoring", "Guided Grad-CAM"))
    assert "1 passed" in ran.stdout
