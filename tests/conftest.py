import os

import pytest
from hypothesis import settings

from histoaudit.core.blobs import FolderBlobs
from histoaudit.core.settings import Settings
from histoaudit.core.store import Store

pytest_plugins = [
    "tests.support.servers",
    "tests.support.cohorts",
    "tests.support.tissue_study",
    "tests.support.nuclei",
    "tests.support.given_models",
    "tests.support.gateway",
]
pytest.register_assert_rewrite("tests.gateway.one_machine")

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # the ONNX exporter loads the runtime before histoaudit can say so

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith(("HISTOAUDIT_", "PREFECT_API_"))]:
    del os.environ[name]  # a developer's own store or server must never be a test's


@pytest.fixture(autouse=True)
def own_registry(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "user-data"))


@pytest.fixture
def store(tmp_path):
    return Store(FolderBlobs(tmp_path / "store"), "local")


@pytest.fixture(params=["folder", "s3"])
def any_store(request, store):
    return store if request.param == "folder" else Store.open(Settings(**request.getfixturevalue("s3_settings")))
