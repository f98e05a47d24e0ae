import hashlib
import hmac
import json
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from histoaudit.core.blobs import open_blobs
from histoaudit.core.errors import HistoauditError, InputError
from histoaudit.core.settings import Settings
from histoaudit.core.store import Store, encode_json
from histoaudit.flows.failures import Failure, StoredFailure, discreetly


@pytest.fixture(params=["folder", "s3"])
def blobs(request, tmp_path):
    fields = request.getfixturevalue("s3_settings") if request.param == "s3" else {"store": str(tmp_path / "store")}
    return open_blobs(Settings(**fields))


def test_processes_that_start_together_agree_on_one_secret_per_tenant(blobs):
    with ThreadPoolExecutor(8) as pool:
        found = set(pool.map(lambda _: Store(blobs, "north").pseudonym("patient", "P1"), range(8)))

    secret = bytes.fromhex(json.loads(blobs.get("north/pseudonyms.key"))["hex"])
    assert found == {hmac.new(secret, b'["patient", "P1"]', "sha256").hexdigest()}
    assert Store(blobs, "south").pseudonym("patient", "P1") not in found
    with pytest.raises(InputError):
        Store(blobs, "north").get("north/pseudonyms.key")


def test_a_store_without_its_bucket_is_not_ready(s3_settings):
    open_blobs(Settings(**s3_settings)).check()
    with pytest.raises(InputError, match="NoSuchBucket"):
        open_blobs(Settings(**s3_settings | {"store": "s3://absent"})).check()


def test_only_its_owner_can_read_a_folder_store(store, tmp_path):
    path = tmp_path / "store" / store.put(b"pixels", "png")

    modes = [stat.S_IMODE(each.stat().st_mode) for each in (tmp_path / "store", tmp_path / "store" / "local", path)]
    assert modes == [0o700, 0o700, 0o600]


@pytest.mark.parametrize("error", [InputError("P-0042 has no label.", "no_label", "slides"), KeyError("P-0042")])
def test_what_prefect_sees_of_a_failure_does_not_give_its_message_away(error, store):
    def work():
        raise error

    with pytest.raises(StoredFailure) as caught:
        discreetly(store, lambda: discreetly(store, work))

    original, stored = caught.value.original(store), store.get_json(caught.value.key, Failure)
    assert ("P-0042" in str(caught.value), caught.value.__context__) == (False, None)
    assert hashlib.sha256(encode_json(stored)).hexdigest() not in caught.value.key
    assert "P-0042" in str(original)
    assert (type(original), original.field) == (
        (InputError, "slides") if error.args[0][-1] == "." else (HistoauditError, "")
    )
