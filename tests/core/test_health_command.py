"""The probe of containers."""

import re
import shutil
import time

from histoaudit.core.health import CHECK_EVERY_S
from tests.support.certificates import Certificates
from tests.support.needs import histoaudit
from tests.support.servers import free_port, services


def test_health_tells_ready_from_alive_from_away_and_imports_nothing_heavy(tmp_path):
    env = {"HISTOAUDIT_STORE": str(store := tmp_path / "volume" / "store")}
    env |= {"HISTOAUDIT_TLS_DIR": str(Certificates(tmp_path / "tls").service)}
    env |= {"HISTOAUDIT_HEALTH_LISTEN": f"127.0.0.1:{free_port()}"}

    with services(["statistics"], env, tmp_path) as addresses:
        ready = histoaudit("health", env=env | {"PYTHONPROFILEIMPORTTIME": "1"})
        with_certificate = histoaudit("health", addresses["statistics"], env=env)
        shutil.rmtree(store.parent, ignore_errors=True)
        store.parent.touch()
        time.sleep(CHECK_EVERY_S)
        without_store = histoaudit("health", env=env)
        alive = histoaudit("health", "--liveness", env=env)
    away = histoaudit("health", "--liveness", env=env)

    assert [each.returncode for each in (ready, with_certificate, without_store, alive, away)] == [0, 0, 1, 0, 1]
    imported = set(re.findall(r"\| +(\w+)$", ready.stderr, re.MULTILINE))
    assert imported & {"grpc", "numpy", "pandas", "numba", "torch", "prefect"} == {"grpc"}
