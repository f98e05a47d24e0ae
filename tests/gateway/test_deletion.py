"""What a deletion finds, and what it spares. It needs only the store."""

import pytest

from histoaudit.core.blobs import FolderBlobs
from histoaudit.core.errors import RefusedError
from histoaudit.core.operations import Ending, Started, StoredOperation, note_tiled_as, now
from histoaudit.core.store import Store, digest_of
from histoaudit.gateway.deletion import delete_operation, delete_slide

A, B, C, SHARED, ARCHIVED, SLIDE, OTHER_SLIDE = map(digest_of, range(7))


@pytest.fixture
def store(tmp_path):
    return Store(FolderBlobs(tmp_path), "north")


def scored(store, request_id, sources, tiled_as, is_done=True):
    operation, request = StoredOperation(store, digest_of(request_id)), digest_of(sources)
    for source in sources:
        store.put(b"pixels", "part", source)
        operation.note_use(source, request)
        note_tiled_as(store, source, tiled_as)
    store.put(b"tiles", "pack", tiled_as)
    store.put_json(Started(method="ScoreSlide", request=request, created=now(), call=""), operation.started_key)
    if is_done:
        operation.end(Ending(state="SUCCEEDED", result={}))
    return operation


def test_an_id_that_went_to_another_slide_is_not_deleted_with_the_first(store):
    delete_operation(scored(store, "order", [A], A), None)
    corrected = scored(store, "order", [B], B)

    assert not delete_slide(store, [A], False, None).deleted_operations
    assert corrected.ending()
    assert delete_slide(store, [B], False, None).deleted_operations == [corrected.name]
    assert store.keys("") == []


@pytest.mark.parametrize("named", [A, ARCHIVED])
def test_a_slide_that_is_uploaded_and_archived_goes_whole_under_either_name(store, named):
    scored(store, "uploaded", [A], A)
    scored(store, "archived", [ARCHIVED], A)

    assert len(delete_slide(store, [named], named == ARCHIVED, None).deleted_operations) == 2
    assert store.keys("") == []


def test_a_slide_in_use_under_another_name_is_not_deleted(store):
    scored(store, "uploaded", [A], A, is_done=False)
    scored(store, "archived", [ARCHIVED], A)

    with pytest.raises(RefusedError, match="is using the slide"):
        delete_slide(store, [ARCHIVED], True, None)


def test_one_file_stands_for_its_slides_other_files_but_not_for_one_that_is_shared(store):
    other = scored(store, "other", [C, SHARED], OTHER_SLIDE)
    scored(store, "own", [A, B, SHARED], SLIDE)

    delete_slide(store, [A], False, None)

    assert {store.slide_of(key) for key in store.keys("slides")} == {C, SHARED, OTHER_SLIDE}
    assert other.ending()
