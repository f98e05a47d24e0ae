"""What the server leaves open, and what it leaves in its logs and records."""

import json
import ssl
import stat

import httpx
import pandas as pd
import psutil

from tests.gateway.one_machine.support import MARKER, new_slide, stored
from tests.support.gateway import refused
from tests.support.needs import histoaudit


def test_other_users_of_the_machine_find_nothing_open(gateway):
    server = psutil.Process(gateway.process.pid)
    listening = {
        f"{each.laddr.ip.removeprefix('::ffff:')}:{each.laddr.port}"
        for process in (server, *server.children(recursive=True))
        for each in process.net_connections()
        if each.status == psutil.CONN_LISTEN
    }

    (prefect,) = listening - {gateway.address, gateway.env["HISTOAUDIT_METRICS_LISTEN"]}
    assert prefect.startswith("127.0.0.1:")
    assert httpx.post(f"http://{prefect}/api/flow_runs/filter", trust_env=False).status_code == 401
    assert {stat.S_IMODE(each.stat().st_mode) for each in (gateway.folder / "store").iterdir()} == {0o700}
    assert "Another 'serve all'" in histoaudit("serve", "all", "--listen", "127.0.0.1:0", env=gateway.env).stderr


def test_the_marker_is_in_no_log_name_metric_or_record_of_prefects(gateway, scorer, tmp_path):
    slide = scorer.upload(path := new_slide(tmp_path), path.name)
    scorer.result(operation := scorer.score(slide, request_id=MARKER))
    with refused("PERMISSION_DENIED", "wrong_role"):
        gateway.caller("audit").get(operation)
    home = gateway.folder / "store/.gateway"
    own = gateway.certificates.service
    (tls := ssl.create_default_context(cafile=own / "ca.crt")).load_cert_chain(own / "tls.crt", own / "tls.key")
    metrics = httpx.get(f"https://{gateway.env['HISTOAUDIT_METRICS_LISTEN']}/metrics", verify=tls, trust_env=False)
    seen = {"metrics": metrics.content, "names": str(stored(gateway)).encode()}
    seen |= {each.name: each.read_bytes() for each in (*gateway.logs, *home.iterdir()) if each.is_file()}

    assert [name for name, data in seen.items() if MARKER.lower().encode() in data.lower()] == []
    assert operation.name[-64:].encode() in seen["prefect.db"] + seen.get("prefect.db-wal", b"")
    assert b"ScoreSlide" in seen["metrics"]
    lines = [json.loads(line) for line in seen["serve-0.log"].splitlines() if not line.startswith(b"Serving")]
    assert [line for line in lines if line["event"] == "fault"] == []
    access = pd.read_json(home / "access.log", lines=True).query(f"operation == '{operation.name[-64:]}'")
    assert {("north-score", "ScoreSlide", "OK"), ("north-audit", "GetOperation", "PERMISSION_DENIED")} <= set(
        access[["caller", "method", "code"]].itertuples(index=False, name=None)
    )
