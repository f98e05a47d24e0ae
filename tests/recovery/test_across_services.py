"""One study's life on MinIO, with its readers in other processes: damage, a changed recipe, and gc."""

import pytest

from benchmarks.chaos.study import write_study
from histoaudit.api import export_geojson, gc, predict, register_model, run_study, verify_store
from histoaudit.core.settings import Settings
from histoaudit.core.stages import Manifest
from histoaudit.core.store import Store
from histoaudit.flows.changes import LOST
from tests.support.cohorts import edit_study
from tests.support.damage import overwrite
from tests.support.servers import services


def harm_unseen(store):
    """One model, and every image of two slides. The scores go, so that a service has to read those."""
    keys = [key for key in store.keys("") if "/manifests/" in key]
    manifests = {key: store.get_json(key, Manifest) for key in keys}
    models, packs = (
        [each.objects[name] for each in manifests.values() if each.stage == stage]
        for stage, name in (("training", "weights"), ("tiling", "tiles"))
    )
    overwrite(store, models[0])
    for key in packs[:2]:
        overwrite(store, key, lambda data: data.replace(b"JFIF", b"JFIG"))
    for key, manifest in manifests.items():
        store.delete(key) if manifest.stage == "scoring" else store.touch(key)


@pytest.mark.slow
def test_damage_a_change_and_gc(shared_prefect, s3_settings, tmp_path, monkeypatch):
    study, out = edit_study(write_study(tmp_path / "study"), training={"epochs": 1, "batch_size": 16}), tmp_path / "out"
    for name, value in (s3_settings | {"threads": "1"}).items():
        monkeypatch.setenv(f"HISTOAUDIT_{name.upper()}", value)
    store = Store.open(Settings())

    with services(["tiling", "inference"], {"HISTOAUDIT_SLIDE_ROOTS": str(study.parent)}, tmp_path) as addresses:
        for name, address in addresses.items():
            monkeypatch.setenv(f"HISTOAUDIT_{name.upper()}_ADDRESS", address)
        first = run_study(study, out)
        harm_unseen(store)

        repaired = run_study(study, out)

        assert repaired.result == first.result
        assert [(each.step, each.causes) for each in repaired.changes] == [
            ("Tiling slides", {LOST: 2}),
            ("Training folds", {LOST: 1}),
            ("Scoring tiles", {LOST: repaired.changes[2].total}),
        ]
        assert (found := verify_store()).damaged == found.missing == []
        assert "damaged_object" in (tmp_path / "inference.log").read_text()

        register_model(out, name="first")
        longer = run_study(edit_study(study, training={"epochs": 2, "batch_size": 16}), out)

        assert str(longer.changes[0]) == "Training folds: 2 of 2, as `epochs` went from 1 to 2."
        assert gc(min_age_hours=0).freed_bytes.total() > 0
        assert export_geojson(out, tmp_path / "exported", slides=["phantom-001"])
        register_model(out, name="longer")
        for name in ("first", "longer"):
            assert predict([study.parent / "slides" / "phantom-001.svs"], tmp_path / name, model=name)
