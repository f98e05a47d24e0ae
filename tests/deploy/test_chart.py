"""What the chart renders. test_chart_in_cluster.py installs and runs it."""

import re
import tomllib
from urllib.parse import urlsplit

import pytest
import yaml

from histoaudit.core.settings import SERVICES, Settings
from tests.support.chart import (
    CHART,
    COMPONENT,
    CPU_VALUES,
    EXTERNAL_POSTGRESQL,
    EXTERNAL_PREFECT,
    EXTERNAL_S3,
    by_component,
    helm,
    render,
)
from tests.support.needs import ROOT

SERVED = {*SERVICES, "gateway", "worker"}
OUTSIDE = "outside"


@pytest.fixture(scope="module")
def default():
    return render()


def pods_in(objects):
    specs = {}
    for each in objects:
        spec = each.get("spec", {}).get("jobTemplate", each).get("spec", {})
        if pod := spec.get("template", each if each["kind"] == "Pod" else None):
            specs[pod["metadata"]["labels"][COMPONENT]] = pod["spec"]
    return specs


def containers_of(pod):
    return pod.get("initContainers", []) + pod["containers"]


def env_of(pod):
    return {each["name"]: each.get("value") for container in containers_of(pod) for each in container.get("env", [])}


def may_call(objects, caller, callee, port):
    """By the rules of NetworkPolicy: the caller's egress and the callee's ingress must both allow it."""

    def allows(own, direction, peers_key, other):
        rules = [] if own == OUTSIDE else by_component(objects, "NetworkPolicy")[own]["spec"][direction] or []
        return own == OUTSIDE or any(
            port in [each["port"] for each in rule["ports"]]
            and (
                peers_key not in rule
                or other in [peer["podSelector"]["matchLabels"][COMPONENT] for peer in rule[peers_key]]
            )
            for rule in rules
        )

    return allows(caller, "egress", "to", callee) and allows(callee, "ingress", "from", caller)


def stated_calls(objects):
    """Whom each pod's own environment and arguments tell it to call."""
    services = {each["metadata"]["name"]: name for name, each in by_component(objects, "Service").items()}
    for caller, pod in pods_in(objects).items():
        env = env_of(pod)
        named = [
            value
            for name, value in env.items()
            if name.endswith(("_ADDRESS", "_ENDPOINT")) or name == "PREFECT_API_URL"
        ]
        if host := env.get("PREFECT_SERVER_DATABASE_HOST"):
            named.append(f"{host}:{env['PREFECT_SERVER_DATABASE_PORT']}")
        for address in named + (pod["containers"][0]["args"] if caller == "test" else []):
            url = urlsplit(address if "//" in address else f"//{address}")
            yield caller, services.get(url.hostname, OUTSIDE), url.port or {"https": 443, "http": 80}[url.scheme]


def test_the_chart_stands_alone_and_follows_the_package(default):
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert "dependencies" not in chart
    assert not (CHART / "charts").exists()
    assert chart["appVersion"] == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert set(pods_in(default)) == SERVED | {"s3", "prefect", "postgresql", "certificate", "test"}
    assert set(by_component(default, "PodDisruptionBudget")) == SERVED
    assert helm("lint", "--strict", CHART).returncode == 0


def test_every_container_is_limited_and_confined():
    for pod in pods_in(render({"torchserve": {"models": [{"name": "kras"}]}, "gc": {"schedule": "@weekly"}})).values():
        assert (pod["automountServiceAccountToken"], pod["enableServiceLinks"]) == (False, False)
        for container in containers_of(pod):
            assert {"cpu", "memory"} <= container["resources"]["limits"].keys()
            assert container["securityContext"]["readOnlyRootFilesystem"]


def test_every_variable_is_one_that_histoaudit_reads():
    values = {"torchserve": {"models": [{"name": "kras"}]}, "archive": {"url": "s3://slides"}}
    stated = {
        name for pod in pods_in(render(values)).values() for name in env_of(pod) if name.startswith("HISTOAUDIT_")
    }
    assert len(stated) > 15
    assert stated <= {f"HISTOAUDIT_{name.upper()}" for name in Settings.model_fields}


def test_the_device_follows_the_gpu_request(default):
    def on_gpu(objects):
        return {name for name, pod in pods_in(objects).items() if env_of(pod).get("HISTOAUDIT_DEVICE") == "cuda"}

    assert on_gpu(default) == {"training", "inference", "attribution", "segmentation"}
    assert on_gpu(render(CPU_VALUES)) == set()


def test_callers_see_each_replica_of_a_service(default):
    services = by_component(default, "Service")
    assert all(services[name]["spec"]["clusterIP"] == "None" for name in SERVICES)


def test_only_the_certificates_job_sees_the_authority(default):
    seeing = [name for name, pod in pods_in(default).items() if "audit-histoaudit-authority" in str(pod)]
    assert seeing == ["certificate"]


def test_your_own_certificate_leaves_no_authority_or_role_in_the_cluster():
    objects = render({"tls": {"existingSecret": "own"}})
    assert not {"Job", "Role", "RoleBinding"} & {each["kind"] for each in objects}
    assert set(by_component(objects, "Secret")) == {"credentials"}
    mounted = {
        each["secret"]["secretName"] for pod in pods_in(objects).values() for each in pod["volumes"] if "secret" in each
    }
    assert mounted == {"own"}


def test_your_variables_replace_the_charts():
    values = {"env": [{"name": "HOME", "value": "/all"}], "tiling": {"env": [{"name": "HOME", "value": "/one"}]}}
    pods = pods_in(render(values))
    for name, home in {"tiling": "/one", "worker": "/all"}.items():
        assert [each["value"] for each in pods[name]["containers"][0]["env"] if each["name"] == "HOME"] == [home]


def test_the_longest_release_names_fit_and_stay_apart():
    first, second = ({each["metadata"]["name"] for each in render(release="r" * 52 + last)} for last in "ab")
    assert not first & second
    assert max(map(len, first)) <= 63


@pytest.mark.parametrize(
    "values", [{"gc": {"schedule": "@weekly"}}, EXTERNAL_S3 | EXTERNAL_PREFECT, EXTERNAL_POSTGRESQL], ids=str
)
def test_the_policies_allow_each_call_that_a_pod_is_told_to_make_and_no_other(values):
    objects = render(values | {"weights": {"volume": {"persistentVolumeClaim": {"claimName": "weights"}}}})
    parts, stated = [*pods_in(objects), OUTSIDE], set(stated_calls(objects))
    ports = {port for _, _, port in stated} | {443, 9090}
    allowed = {
        (caller, callee, port)
        for caller in parts
        for callee in parts
        for port in ports
        if caller != callee and may_call(objects, caller, callee, port)
    }
    assert allowed == stated | {(OUTSIDE, "gateway", 50051), ("certificate", OUTSIDE, 443)}


def test_without_a_volume_of_weights_only_the_worker_may_download_them(default):
    assert {name for name in SERVED if may_call(default, name, OUTSIDE, 443)} == {"worker"}


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"tilling": {"replicas": 2}}, "tilling"),
        ({"tiling": {"replica": 2}}, "replica"),
        ({"tiling": {"replicas": 0}}, "/tiling/replicas"),
        ({"tiling": {"gpus": 1}}, "gpus"),
        ({"training": {"gpus": 2}}, "/training/gpus"),
        ({"worker": {"resources": {"limits": {"cpu": None}}}}, "/worker/resources/limits"),
        ({"worker": {"resources": {"limits": {"memory": "8GB"}}}}, "/worker/resources/limits/memory"),
        ({"tiling": {"autoscaling": {"minReplicas": 2}}}, "maxReplicas"),
        ({"s3": {"endpoint": "https://s3.example.org"}}, "/s3/existingSecret"),
        ({"s3": {"endpoint": "s3.example.org", "existingSecret": "own"}}, "/s3/endpoint"),
        ({"s3": {"bucket": "../up"}}, "/s3/bucket"),
        ({"prefect": {"apiUrl": "https://prefect.example.org", "existingSecret": "own"}}, "/prefect/apiUrl"),
        ({"postgresql": {"host": "db.example.org"}}, "/postgresql/existingSecret"),
        ({"postgresql": {"port": 99999}}, "/postgresql/port"),
        ({"tls": {"hosts": ["audit.example.org:443"]}}, "/tls/hosts/0"),
        ({"tls": {"existingSecret": "own", "hosts": ["audit.example.org"]}}, "/tls/hosts"),
        ({"archive": {"url": "s3://slides", "volume": {"nfs": {}}}}, "/archive/volume"),
    ],
    ids=lambda each: re.sub(r"\W", "", each) if isinstance(each, str) else "",
)
def test_the_schema_refuses_bad_values_and_names_them(values, named):
    done = helm("template", "audit", CHART, values=values)
    assert done.returncode == 1
    assert "schema" in done.stderr
    assert named in done.stderr
