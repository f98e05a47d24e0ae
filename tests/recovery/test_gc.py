"""What gc removes, and what it must never touch."""

import errno
import hashlib
import os
import subprocess
import sys
import tempfile
import time
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from histoaudit.api import forget_run, gc, list_runs, verify_store
from histoaudit.api.registry import register_model
from histoaudit.api.run_keeping import RunKeeper
from histoaudit.cli.main import app
from histoaudit.core import garbage
from histoaudit.core.atlas import ATLAS_FILE, Atlas
from histoaudit.core.blobs import FolderBlobs
from histoaudit.core.errors import InputError, RefusedError, StoreError
from histoaudit.core.garbage import collect
from histoaudit.core.operations import Candidates, Ending, Started, StoredOperation, now
from histoaudit.core.registry import Registry
from histoaudit.core.runs import RUNS, KeptRun, Steps
from histoaudit.core.scratch import abandoned_folders, temporary_folder
from histoaudit.core.seals import BLANK_SEAL
from histoaudit.core.stages import Product, Stage
from histoaudit.core.store import Store, digest_of, encode_json
from histoaudit.core.uploads import PART_BYTES, read_upload
from histoaudit.flows.journal import Journal
from histoaudit.gateway.deletion import delete_operation
from histoaudit.gateway.receiving import receive
from histoaudit.v1.gateway_pb2 import UploadFileRequest
from histoaudit.worker import audits
from tests.support.damage import overwrite
from tests.support.models import register
from tests.support.servers import services

DAY_S = 24 * 3600


@pytest.fixture(autouse=True)
def own_temporary_folder(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))


def work(store, name, slide=None):
    slide = slide and digest_of(slide)
    return Stage("toy", 1).run_once(
        store, {}, {"name": name}, lambda: Product({"out": store.put(name.encode(), "bin", slide)}), slide
    )


def steps_of(*outcomes):
    return Steps(manifests={"step": {each.key: "" for each in outcomes}})


def begin(store, out):
    return RunKeeper(store, "elsewhere", out / "study.yaml", out)


def finish(store, keeper, out, *outcomes):
    """Every run has the same plan, as when only the slides' files or the code have changed."""
    plan, audit = store.put_json(steps_of()), store.put_json(steps_of(*outcomes))
    out.mkdir(exist_ok=True)
    (out / ATLAS_FILE).write_bytes(encode_json(Atlas(plan=plan, audit=audit, scores="", tilings=[], audits=[])))
    keeper.finish(steps_of(), steps_of(*outcomes))


def run(store, out, *names):
    keeper = begin(store, out)
    finish(store, keeper, out, *(work(store, name, slide=name if name < "c" else None) for name in names))


def age(folder, seconds=2 * DAY_S):
    for path in folder.rglob("*"):
        os.utime(path, (path.stat().st_mtime - seconds,) * 2)


def sweep(store):
    """As if a moment had passed."""
    return collect(store, min_age_s=-1)


def contents(store):
    return {store.get(key) for key in store.keys("") if key.endswith(".bin")}


def operation(store, name, *outcomes, method="StartStudy", is_done=True):
    made = StoredOperation(store, digest_of(name))
    store.put_json(Started(method=method, request="", created=now(), call=""), made.started_key)
    if is_done:
        store.put_json(
            KeptRun(study="", folder="", at=now(), steps=store.put_json(steps_of(*outcomes))), made.key(RUNS)
        )
        made.end(Ending(state="SUCCEEDED", result={}))
    return made


def abandon_a_temporary_folder():
    killed = "import os, histoaudit.core.scratch as s\nwith s.temporary_folder(): os._exit(0)"
    subprocess.run([sys.executable, "-c", killed], env=os.environ | {"TMPDIR": tempfile.tempdir}, check=True)


def test_only_what_nothing_refers_to_goes(any_store, tmp_path):
    store = any_store
    run(store, tmp_path / "one", "a", "b", "overwritten")
    run(store, tmp_path / "two", "b", "other run")
    run(store, tmp_path / "one", "rerun")
    register(store, "mine", [work(store, "model").key], None)
    operation(store, "study", work(store, "operation")).store.put(b"its file", "bin")
    StoredOperation(store, digest_of("deleted")).store.put(b"late file", "bin")
    store.put_sealed(BLANK_SEAL.encode(), store.key("checkpoints", "0" * 64, "safetensors"))
    sha256 = hashlib.sha256(b"slide").hexdigest()
    receive(store, UploadFileRequest(sha256=sha256, size_bytes=5), [b"slide"])
    receive(store, UploadFileRequest(sha256="1" * 64, size_bytes=PART_BYTES + 1), [bytes(PART_BYTES)])
    Store(store._blobs, "local2").put(b"another tenant's", "bin")
    pseudonym, before = store.pseudonym("patient", "P1"), {each.key: each.size_bytes for each in store.listing()}

    assert not collect(store, DAY_S).removed
    planned = collect(store, -1, dry_run=True)
    assert {each.key for each in store.listing()} == before.keys()
    found = sweep(store)

    assert contents(store) == {b"b", b"other run", b"rerun", b"model", b"operation", b"its file"}
    assert found == planned
    assert found.kept_bytes == sum(each.size_bytes for each in store.listing())
    assert found.kept_bytes + found.freed_bytes.total() == sum(before.values())
    assert (store.keys("checkpoints"), store.keys(f"slides/{'1' * 64}")) == ([], [])
    assert list(read_upload(store, sha256)) == [b"slide"]
    assert Store(store._blobs, "local").pseudonym("patient", "P1") == pseudonym
    assert len(Store(store._blobs, "local2").keys("")) == 1
    assert not sweep(store).removed
    Registry(store).remove("mine")
    sweep(store)
    assert b"model" not in contents(store)


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.sampled_from("xyz"), st.sets(st.sampled_from("abcde")), st.booleans()), max_size=5))
def test_after_any_history_exactly_the_last_run_into_each_folder_is_kept(tmp_path_factory, history):
    folder = tmp_path_factory.mktemp("history")
    store, last = Store(FolderBlobs(folder / "store"), "local"), {}
    for out, names, collects in history:
        run(store, folder / out, *sorted(names))
        last[out] = names
        if collects:
            sweep(store)

    sweep(store)

    kept = set().union(*last.values())
    assert contents(store) == {name.encode() for name in kept}
    assert all(work(store, name, slide=name if name < "c" else None).reused for name in kept)


@pytest.mark.parametrize("kind", ["run", "operation"])
def test_unfinished_work_keeps_what_it_has_made_or_reused_however_long_ago(store, tmp_path, kind):
    work(store, "reused"), work(store, "garbage")
    age(tmp_path)
    begin(store, tmp_path / "out") if kind == "run" else operation(store, "busy", is_done=False)
    assert work(store, "reused").reused
    work(store, "made")
    store.put_sealed(BLANK_SEAL.encode(), store.key("checkpoints", "0" * 64, "safetensors"))
    age(tmp_path)
    if kind == "run":
        begin(store, tmp_path / "out")  # a second try, which fails too

    found = gc(tmp_path, min_age_hours=0)

    assert (contents(store), len(store.keys("checkpoints")), len(found.unfinished)) == ({b"reused", b"made"}, 1, 1)


def test_a_run_that_was_moved_aside_outlasts_one_of_the_same_plan_in_its_place(store, tmp_path):
    run(store, tmp_path / "out", "before an upgrade")
    (tmp_path / "out").rename(tmp_path / "aside")
    run(store, tmp_path / "out", "after it")

    sweep(store)

    assert contents(store) == {b"before an upgrade", b"after it"}


def test_a_manifest_that_is_reused_during_gc_keeps_its_objects(store, tmp_path, monkeypatch):
    work(store, "old")
    age(tmp_path)
    listed = list(store.listing())
    assert work(store, "old").reused
    monkeypatch.setattr(store, "listing", lambda: iter(listed))

    assert not collect(store, DAY_S).removed


def test_a_stage_that_no_run_names_stays_with_objects_that_are_needed(store, tmp_path):
    inner = work(store, "features")
    outer = Stage("outer", 1).run_once(store, {}, {}, lambda: Product(inner.manifest.objects))
    finish(store, begin(store, tmp_path / "out"), tmp_path / "out", outer)

    sweep(store)

    assert work(store, "features").reused


def test_nothing_goes_while_a_runs_needs_are_unknown(store, tmp_path):
    run(store, tmp_path / "out", "a")
    overwrite(store, store.keys(RUNS)[0])

    with pytest.raises(StoreError, match=r"Nothing was removed.*runs forget"):
        sweep(store)

    assert contents(store) == {b"a"}
    forget_run(list_runs(tmp_path)[0].id, tmp_path)
    sweep(store)
    assert not list((tmp_path / "store" / "local").glob("slides/*"))


@pytest.mark.parametrize("code", [errno.EIO, errno.EACCES])
def test_nothing_goes_while_the_folder_of_runs_cannot_be_read(store, tmp_path, code):
    run(store, tmp_path / "out", "a")
    scandir = os.scandir

    def failing(path):
        if os.fspath(path).rstrip("/").endswith(RUNS):
            raise OSError(code, os.strerror(code))
        return scandir(path)

    with mock.patch("os.scandir", failing), pytest.raises(StoreError, match="runs: cannot be read"):
        sweep(store)

    assert contents(store) == {b"a"}


@pytest.mark.parametrize("command", [gc, verify_store, list_runs])
def test_a_runs_store_that_cannot_be_read_is_not_taken_for_the_shared_one(store, tmp_path, monkeypatch, command):
    run(store, out := tmp_path / "out", "a")
    monkeypatch.setenv("HISTOAUDIT_STORE", str(tmp_path / "store"))
    (out / "store").symlink_to("store")  # a loop, which even root cannot read

    with pytest.raises(InputError, match=r"out/store/local: cannot be read"):
        command(out)


def test_leftovers_of_killed_processes_go_and_the_users_own_files_stay(store, tmp_path):
    work(store, "a")
    partials = [folder / f".{'0' * 32}.partial" for folder in (tmp_path, tmp_path / "store" / "local" / "objects")]
    own = [tmp_path / "store" / "local" / "objects" / "notes.partial", tmp_path / "tmp" / "histoaudit-demo" / "report"]
    for path in (*partials, *own):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(b"half")
    abandon_a_temporary_folder()
    age(tmp_path)

    with temporary_folder() as in_use:
        found = gc(tmp_path)
        assert set((tmp_path / "tmp").iterdir()) == {in_use.parent, own[1].parent}

    assert [path.exists() for path in (*partials, *own)] == [False, False, True, True]
    assert found.removed["temporary folders of killed commands"] == 1


def test_a_server_that_starts_removes_what_a_killed_one_left(tmp_path):
    abandon_a_temporary_folder()
    assert list(abandoned_folders())
    variables = {"TMPDIR": tempfile.tempdir, "HISTOAUDIT_STORE": str(tmp_path / "store")}

    with services(["statistics"], variables, tmp_path):
        assert not list(abandoned_folders())


def test_the_commands_list_forget_and_free(store, tmp_path):
    def said(*arguments, status=0):
        done = CliRunner().invoke(app, [*arguments, str(tmp_path)])
        assert done.exit_code == status, done.output
        return done.output

    run(store, tmp_path / "out", "a")
    listed = said("runs", "list")
    assert f"finished    {tmp_path / 'out' / 'study.yaml'} -> {tmp_path / 'out'}" in listed
    said("runs", "forget", listed.split()[0])
    assert "kept only because it is new" in said("gc")
    assert "Damaged: 0" in said("verify")
    overwrite(store, key := work(store, "a", "a").manifest.objects["out"])
    assert key in said("verify", status=1)
    age(tmp_path)
    assert said("gc", "--dry-run").startswith("Would free")
    assert f"the store {tmp_path / 'store'} keeps" in said("gc", "--min-age-hours", "0")
    assert contents(store) == set()
    with pytest.raises(InputError, match="holds no store"):
        gc(tmp_path / "tmp")


def test_verify_names_what_a_run_or_a_model_needs_and_the_store_lacks(store, tmp_path):
    run(store, tmp_path / "out", "a", "b", "c")
    register(store, "mine", [(model := work(store, "model")).key], None)
    gone = [work(store, "a", "a").manifest.objects["out"], work(store, "c").key, model.manifest.objects["out"]]
    for key in (*gone, work(store, "garbage").manifest.objects["out"]):
        store.delete(key)

    found, said = verify_store(tmp_path), CliRunner().invoke(app, ["verify", str(tmp_path)])

    assert (found.damaged, found.missing, found.damaged_models) == ([], sorted(gone), ["mine"])
    assert f"missing: {gone[0]}" in said.output
    Registry(store).remove("mine")
    assert CliRunner().invoke(app, ["verify", str(tmp_path)]).exit_code == 1


@pytest.mark.parametrize("clock_behind_s", [0, 300])
def test_deleting_a_study_erases_what_only_it_needs(any_store, monkeypatch, clock_behind_s):
    store = any_store
    monkeypatch.setattr(garbage, "time", SimpleNamespace(time=lambda: time.time() - clock_behind_s))
    store.put(b"table of patients", "bin")
    store.put_json(Steps(manifests={}), store.key("failures", "0" * 64, "json"))
    own, shared, model, tiles = (work(store, "own"), work(store, "both"), work(store, "model"), work(store, "t", "s"))
    study = operation(store, "study", own, shared, model, tiles)
    operation(store, "another", shared)
    register(store, "mine", [model.key], None)

    delete_operation(study, None)

    assert (contents(store), store.keys("failures")) == ({b"both", b"model", b"t"}, [])


def test_deleting_a_study_spares_a_request_that_is_being_recorded(store):
    arriving = StoredOperation(store, digest_of("arriving")).key("requests")
    store.put_json(Steps(manifests={}), arriving)

    delete_operation(operation(store, "study"), None)

    assert store.exists(arriving)


def test_no_model_can_be_registered_from_a_study_whose_weights_are_being_erased(store, monkeypatch):
    study, offered = operation(store, "study", work(store, "weights")), []
    store.put_json(Candidates(models=[]), study.key("candidates"))
    listing = Store.listing
    monkeypatch.setattr(Store, "listing", lambda it: offered.append(it.exists(study.key("candidates"))) or listing(it))

    delete_operation(study, None)

    assert set(offered) == {False}


def test_deleting_a_study_spares_a_model_that_is_being_registered_from_a_local_run(store, tmp_path, monkeypatch):
    study, local = operation(store, "study"), Store(FolderBlobs(tmp_path / "elsewhere"), "local")
    age(tmp_path)
    model = register(local, "mine", [work(local, "weights").key], None)
    result = SimpleNamespace(audits=[model.audit], planted=None)
    run = SimpleNamespace(store=local, result=result, plan=SimpleNamespace(spec=SimpleNamespace(models=[])))
    monkeypatch.setenv("HISTOAUDIT_STORE", str(tmp_path / "store"))
    monkeypatch.setattr("histoaudit.api.registry.open_run", lambda folder: (run, None))
    monkeypatch.setattr("histoaudit.api.registry.record_of", lambda *_: model)
    put = Registry.put
    monkeypatch.setattr(Registry, "put", lambda *arguments: (delete_operation(study, None), put(*arguments)))

    register_model(tmp_path, name="mine")

    assert (contents(store), list_runs(tmp_path)) == ({b"weights"}, [])


def test_a_study_is_not_deleted_while_one_that_overlapped_it_goes_on(store):
    other = operation(store, "other", is_done=False)
    study = operation(store, "study", work(store, "own"))

    with pytest.raises(RefusedError, match=other.name):
        delete_operation(study, None)

    assert study.ending()


def test_a_gateway_study_that_failed_keeps_what_it_finished(store, monkeypatch):
    failing, journal = operation(store, "failing", is_done=False), Journal()

    def train_and_fail(plan_key):
        journal.note("Training folds", None, work(store, "a fold"), 1)
        raise InputError("The next fold diverged.", "diverged")

    patches = {
        "read_study_file": lambda path: SimpleNamespace(models=[]),
        "load_study": lambda path: None,
        "stage_study": lambda *_, share: (store.put_json(steps_of()), []),
        "Journal": lambda: journal,
        "audit_plan": train_and_fail,
    }
    for name, stand_in in patches.items():
        monkeypatch.setattr(audits, name, stand_in)
    with pytest.raises(InputError):
        audits.run_study(mock.Mock(store=store, operation=failing), mock.MagicMock(), mock.Mock())
    failing.end(Ending(state="FAILED", result={}))

    sweep(store)

    assert contents(store) == {b"a fold"}
