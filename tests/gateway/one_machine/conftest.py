"""One real `serve all`, and its callers."""

from contextlib import closing

import pytest

from histoaudit.api import predict
from tests.gateway.one_machine.support import UNFINISHED, child
from tests.support.gateway import MODEL, TENANT, running_gateway
from tests.support.prefect_api import PrefectApi
from tests.support.servers import free_port


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    env = {"HISTOAUDIT_UNFINISHED_OPERATIONS": str(UNFINISHED), "HISTOAUDIT_METRICS_LISTEN": f"127.0.0.1:{free_port()}"}
    with running_gateway(tmp_path_factory.mktemp("gateway"), env) as served:
        yield served


@pytest.fixture
def prefect(gateway):
    env = child(gateway, "worker").environ()
    with closing(PrefectApi(env["PREFECT_API_URL"], env["PREFECT_API_AUTH_STRING"])) as api:
        yield api


@pytest.fixture
def scorer(gateway):
    return gateway.caller("score")


@pytest.fixture
def admin(gateway):
    return gateway.caller("administer")


@pytest.fixture
def locally(gateway, monkeypatch, tmp_path):
    """What `predict` gives with the gateway's registry."""
    monkeypatch.setenv("HISTOAUDIT_STORE", gateway.env["HISTOAUDIT_STORE"])
    monkeypatch.setenv("HISTOAUDIT_TENANT", TENANT)
    return lambda slide, model=MODEL, **options: predict([slide], tmp_path, model=model, **options)[0].prediction
