"""The chart against a real Kubernetes control plane, and its pods as local processes."""

import json
import re
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import httpx
import pytest
import safetensors.torch
import torch

from histoaudit.client import Gateway
from histoaudit.core.settings import SERVICES
from histoaudit.models.networks import new_network
from histoaudit.phantom.cohort import TASKS, write_cohort
from histoaudit.v1 import gateway_pb2 as pb
from tests.support.chart import (
    CPU_VALUES,
    EXTERNAL_POSTGRESQL,
    EXTERNAL_PREFECT,
    EXTERNAL_S3,
    Release,
    by_component,
    control_plane,
    eventually,
)
from tests.support.cohorts import edit_study
from tests.support.kubelet import Kubelet
from tests.support.needs import histoaudit
from tests.support.prefect_api import PrefectApi
from tests.support.torchserve import on_free_ports

ON_GPU = {"training", "inference", "attribution", "segmentation"}
SERVED = (*SERVICES, "worker", "gateway")
PODS = {*SERVED, "s3", "postgresql", "prefect", "certificate"}
TENANT = "north"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("cluster")) as started:
        yield started


def nodes_of(release, components, image_tag=""):
    """Waits until each component has a pod, and that has a node."""

    def scheduled():
        pods = [pod for pod in release.get("pods") if pod["spec"]["containers"][0]["image"].endswith(image_tag)]
        nodes = {name: pod["spec"].get("nodeName") for name, pod in by_component(pods).items()}
        return all(map(nodes.get, components)) and nodes

    return eventually(scheduled)


def secrets_of(release):
    secrets = [each for each in release.get("secrets") if each["type"] == "Opaque"]
    return {name: each.get("data") for name, each in by_component(secrets).items()}


def issue_certificate(kubelet):
    def newest():
        pod = kubelet.release.pods().get("certificate")
        return pod and pod["status"]["phase"] == "Pending" and pod

    job = kubelet.admit(eventually(newest)).start()
    assert job.finish() == 0, job.log().read_text()
    return job


@pytest.mark.parametrize(("values", "on_gpu"), [({}, ON_GPU), (CPU_VALUES, set())], ids=["gpu", "cpu"])
def test_it_installs_and_upgrades_and_only_gpu_pods_get_the_gpu_node(cluster, values, on_gpu):
    release = Release(cluster)
    cluster.add_volume()
    cluster.add_volume()
    release.apply("install", values)
    assert nodes_of(release, PODS) == {name: "gpu" if name in on_gpu else "cpu" for name in PODS}

    release.apply("upgrade", values | {"image": {"tag": "next"}})
    upgraded = nodes_of(release, SERVED, ":next")
    assert {name for name, node in upgraded.items() if node == "gpu"} == on_gpu


def test_a_pod_that_breaks_the_standard_would_be_noticed(cluster):
    with pytest.raises(AssertionError, match="violate PodSecurity"):
        Release(cluster).apply("install", {"weights": {"volume": {"hostPath": {"path": "/weights"}}}})


def test_the_server_takes_every_option(cluster):
    release, peers = Release(cluster), [{"ipBlock": {"cidr": "192.0.2.0/24"}}]
    waiting = {"metric": {"name": "waiting_calls"}, "target": {"type": "AverageValue", "averageValue": "1"}}
    values = EXTERNAL_S3 | {
        "image": {"registry": "registry.example.org/pathology", "pullSecrets": ["pull"]},
        "gpu": {"nodeSelector": {"pool": "gpu"}},
        "tiling": {"autoscaling": {"maxReplicas": 8}, "podAnnotations": {"a": "b"}},
        "inference": {"gpus": 0, "autoscaling": {"maxReplicas": 4, "metrics": [{"type": "Pods", "pods": waiting}]}},
        "gateway": {"service": {"type": "LoadBalancer", "annotations": {"a": "b"}}},
        "env": [{"name": "HISTOAUDIT_THREADS", "value": "3"}],
        "tls": {"hosts": ["audit.example.org", "192.0.2.1", "2001:db8::1"], "authoritySecret": "own"},
        "archive": {"url": "s3://slides"},
        "torchserve": {"models": [{"name": "kras", "tenant": TENANT}, {"name": "tumour"}]},
        "networkPolicy": dict.fromkeys(("gatewayFrom", "prefectFrom", "metricsFrom", "externalTo"), peers)
        | {"extraEgress": [{"ports": [{"port": 3128}]}]},
    }
    cluster.kubectl("label", "node", "gpu", "pool=gpu", "--overwrite")
    release.apply("install", values | EXTERNAL_PREFECT)
    ours = {*SERVED, "certificate"}
    assert nodes_of(release, ours) == {name: "gpu" if name in ON_GPU else "cpu" for name in ours}
    assert set(by_component(release.get("horizontalpodautoscalers"))) == {"tiling", "inference"}

    release.kubectl("scale", "deployment", "audit-histoaudit-tiling", "--replicas=5")
    release.apply("upgrade", values | EXTERNAL_POSTGRESQL)
    assert set(nodes_of(release, ["prefect"])) == ours | {"prefect"}
    assert release.get("deployment", "audit-histoaudit-tiling")["spec"]["replicas"] == 5


def test_secrets_outlast_an_upgrade_an_uninstall_and_a_restore_and_only_the_certificate_is_renewed(cluster):
    release = Release(cluster)
    release.apply("install")
    with Kubelet(release) as kubelet:
        issue_certificate(kubelet)
        first = secrets_of(release)
        assert {name: set(data) for name, data in first.items()} == {
            "authority": {"ca.crt", "ca.key"},
            "certificate": {"ca.crt", "tls.crt", "tls.key"},
            "credentials": {"s3-access-key", "s3-secret-key", "prefect-auth", "postgresql-password"},
        }

        release.apply("upgrade", {"image": {"tag": "next"}})
        assert "is kept" in issue_certificate(kubelet).log().read_text()
        assert secrets_of(release) == first

        generation = release.get("deployment", "audit-histoaudit-gateway")["metadata"]["generation"]
        release.apply("upgrade", {"image": {"tag": "next"}, "tls": {"renewal": "again"}})
        issue_certificate(kubelet)
        renewed = secrets_of(release)
        assert renewed["certificate"]["tls.key"] != first["certificate"]["tls.key"]
        assert renewed | {"certificate": None} == first | {"certificate": None}
        assert release.get("deployment", "audit-histoaudit-gateway")["metadata"]["generation"] == generation + 1

    assert release.helm("uninstall").returncode == 0
    backup = json.loads(release.kubectl("get", "secrets", "--output", "json"))
    release.kubectl("delete", "secrets", "--all")
    release.kubectl("create", "--filename", "-", given=backup)
    release.apply("install")
    assert secrets_of(release) == first | {"certificate": None}


@pytest.fixture(scope="module")
def deployed(cluster, tmp_path_factory):
    """Every pod runs, as on a closed network: with volumes for the archive and the weights."""
    release = Release(cluster)
    with Kubelet(release) as kubelet:
        one_core = {"resources": {"requests": {"cpu": 1}, "limits": {"cpu": 1}}}
        values = {name: one_core | {"gpus": 0} if name in ON_GPU else one_core for name in SERVED}
        values |= {name: {"volume": release.add_claim(name)} for name in ("archive", "weights")}
        values["gc"] = {"schedule": "@yearly", "tenants": ["local", TENANT]}
        values["tls"] = {"hosts": [kubelet.addresses[name] for name in SERVED]}
        release.apply("install", values)
        specs = eventually(lambda: (pods := release.pods()).keys() == PODS and pods)
        job, pods = issue_certificate(kubelet), {}
        for stage in (["s3", "postgresql"], ["prefect", *SERVICES], ["worker", "gateway"]):
            pods |= {name: kubelet.admit(specs[name]).start() for name in stage}
            for name in stage:
                pods[name].wait_until_ready()

        caller = tmp_path_factory.mktemp("caller")
        options = ["--authority", job.volumes["authority"], "--out", caller, "--role", "administer", "--tenant", TENANT]
        assert histoaudit("certificates", "caller", "tester", *options).returncode == 0
        auth = release.secret("audit-histoaudit-credentials")["prefect-auth"].decode()
        with (
            closing(PrefectApi(f"http://{pods['prefect'].address}:4200/api", auth)) as prefect,
            Gateway(f"{pods['gateway'].address}:50051", caller) as gateway,
        ):
            yield SimpleNamespace(
                release=release, values=values, kubelet=kubelet, pods=pods, job=job, prefect=prefect, gateway=gateway
            )


@pytest.fixture(scope="module")
def study(deployed):
    """The flow run of a finished study, and its operation."""
    cache, commit = deployed.kubelet.claim("weights") / "huggingface/hub/models--timm--resnet18.tv_in1k", "0" * 40
    for folder in ("refs", f"snapshots/{commit}"):
        (cache / folder).mkdir(parents=True)
    (cache / "refs" / "main").write_text(commit)
    network = new_network("resnet18", None, torch.Generator().manual_seed(0))
    safetensors.torch.save_file(network.state_dict(), cache / "snapshots" / commit / "model.safetensors")
    path = write_cohort(deployed.kubelet.claim("archive") / TENANT / "studies" / "tiny", 1, 12, 0)
    small = {"training": {"epochs": 1, "batch_size": 16}, "sampling": {"masking_tiles": 2, "saliency_tiles": 1}}
    edit_study(path, tasks={"tumour": TASKS["tumour"]}, folds=2, **small)
    state = deployed.prefect.ended(run := deployed.prefect.start_study("tiny", TENANT))
    assert state["type"] == "COMPLETED", (state, deployed.pods["worker"].log().read_text())
    (operation,) = deployed.gateway.operations()
    return SimpleNamespace(run=run, operation=operation, slide=next(path.parent.glob("slides/*.svs")))


def helm_test(deployed):
    release = deployed.release
    earlier = {pod["metadata"]["uid"] for pod in release.get("pods")}
    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(release.helm, "test", "--timeout=300s")
        pod = eventually(lambda: (pod := release.pods().get("test")) and pod["metadata"]["uid"] not in earlier and pod)
        deployed.kubelet.admit(pod).start().finish()
        return done.result()


def test_a_study_started_in_prefect_goes_through_every_service_to_its_verdict(deployed, study, tmp_path):
    study.operation.fetch("audit.json", tmp_path / "audit.json")
    (audit,) = json.loads((tmp_path / "audit.json").read_text())["audits"]
    assert (audit["task"], audit["patients"]) == ("tumour", 12)
    (artifact,) = deployed.prefect.artifacts(study.run)
    assert audit["verdict"].replace("_", " ") in artifact
    for name in SERVICES:
        events = [json.loads(line) for line in deployed.pods[name].log().read_text().splitlines() if line[0] == "{"]
        assert ("call", "service", "OK") in {(each["event"], each.get("role"), each.get("code")) for each in events}


def test_prefect_keeps_its_records_in_postgresql_behind_a_password(deployed, study):
    dump = deployed.pods["postgresql"].execute("pg_dump", "--table=flow_run")
    assert study.run in dump.stdout.decode()
    with httpx.Client(base_url=f"http://{deployed.pods['prefect'].address}:4200", trust_env=False) as anyone:
        assert anyone.get(f"api/flow_runs/{study.run}").status_code == 401
        assert "<html" in anyone.get("", follow_redirects=True).text
    stranger = deployed.pods["postgresql"].execute("pg_dump", "--no-password", "--host", "0.0.0.0")
    assert b"no password supplied" in stranger.stderr


def test_each_server_proves_the_name_that_it_is_called_by(deployed):
    tls = deployed.pods["worker"].volumes["tls"]
    context = ssl.create_default_context(cafile=tls / "ca.crt")
    context.load_cert_chain(tls / "tls.crt", tls / "tls.key")
    context.set_alpn_protocols(["h2"])
    for name, service in by_component(deployed.release.get("services")).items():
        for suffix in ("", f".{deployed.release.namespace}.svc") if name in SERVED else ():
            with (
                socket.create_connection(
                    (deployed.pods[name].address, service["spec"]["ports"][0]["targetPort"])
                ) as plain,
                context.wrap_socket(plain, server_hostname=service["metadata"]["name"] + suffix) as secure,
            ):
                assert secure.selected_alpn_protocol() == "h2"
    tiling = deployed.pods["tiling"]
    metrics = httpx.get(f"https://{tiling.address}:{tiling.port('metrics')}/metrics", verify=context, trust_env=False)
    assert "histoaudit_queue_calls" in metrics.text


def test_only_the_certificates_job_may_use_the_api_and_only_for_its_secret(deployed):
    release = deployed.release

    def rights(account):
        user = f"system:serviceaccount:{release.namespace}:{account}"
        return {
            " ".join(line.split()) for line in release.kubectl("auth", "can-i", "--list", "--as", user).splitlines()
        }

    anyones, own = rights("anyone"), deployed.job.main["command"][-1]
    assert {pod.spec["serviceAccountName"] for pod in deployed.pods.values()} == {"audit-histoaudit"}
    assert rights("audit-histoaudit") == anyones
    assert rights(deployed.job.spec["serviceAccountName"]) - anyones == {f"secrets [] [{own}] [get patch]"}
    options = ["--authority=/authority", "--account=/account"]
    refused = deployed.job.execute("histoaudit", "certificates", "secret", "audit-histoaudit-credentials", *options)
    assert (refused.returncode, b"Forbidden" in refused.stderr) == (2, True)


def test_the_cron_job_collects_each_tenants_garbage(deployed, study):
    deployed.release.kubectl("create", "job", "now", "--from=cronjob/audit-histoaudit-gc")
    pod = deployed.kubelet.admit(eventually(lambda: deployed.release.pods().get("gc"))).start()
    assert pod.finish() == 0, pod.log().read_text()
    empty, used = re.findall("the store .* keeps (.*)[.]", pod.log().read_text())
    assert (empty, used.split()[1]) == ("0 bytes", "MB")


@pytest.mark.slow
def test_torchserve_beside_inference_scores_a_registered_model(deployed, study):
    gateway, pods = deployed.gateway, deployed.pods
    gateway.register_model(pb.RegisterModelRequest(operation=study.operation.name, name="tumour"))
    gateway.allow_model("tumour", pb.Allowance(scoring=True, reason="a test"))
    served = {"gpus": 0, "models": [{"name": "tumour", "tenant": TENANT}]}
    deployed.release.apply("upgrade", deployed.values | {"torchserve": served})
    spec = eventually(lambda: "initContainers" in (pod := deployed.release.pods()["inference"])["spec"] and pod)
    pods["inference"].close()
    pod = pods["inference"] = deployed.kubelet.admit(spec)
    pod.start(before_sidecar=lambda: on_free_ports(pod.volumes["torchserve"])).wait_until_ready()

    scored = gateway.score_slide(pb.ScoreSlideRequest(model="tumour", slide=gateway.upload_slide(study.slide))).result()

    assert scored.tiles > 0
    assert "Predictions" in pod.log({"name": "torchserve"}).read_text()


@pytest.mark.slow
def test_prefects_database_is_restored_from_a_dump(deployed, study):
    pods, database = deployed.pods, deployed.pods["postgresql"]
    dump = database.execute("pg_dump", "--format", "custom").stdout
    deployed.prefect.http.delete(f"flow_runs/{study.run}").raise_for_status()
    pods["prefect"].close()

    restored = database.execute("pg_restore", "--clean", "--if-exists", "--dbname", "postgres", given=dump)

    assert restored.returncode == 0, restored.stderr
    pods["prefect"].start().wait_until_ready()
    assert deployed.prefect.state(study.run)["type"] == "COMPLETED"
    pods["worker"].wait_until_ready()
    pods["gateway"].wait_until_ready()


def test_helm_test_passes_until_the_store_is_lost_which_restarts_nothing(deployed, study):
    passed = helm_test(deployed)
    assert passed.returncode == 0, passed.stderr

    deployed.pods["s3"].close()
    tiling = deployed.pods["tiling"]
    eventually(lambda: not tiling.passes("readinessProbe"))
    assert tiling.passes("livenessProbe")
    assert "failed" in helm_test(deployed).stderr
