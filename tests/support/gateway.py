"""A real `histoaudit serve all` behind mutual TLS, and plain gRPC calls to it."""

import hashlib
import re
from contextlib import ExitStack, contextmanager
from pathlib import Path

import grpc
import pytest
from google.longrunning import operations_pb2, operations_pb2_grpc

from histoaudit.core.client import open_channel
from histoaudit.core.recipes import TileRecipe
from histoaudit.core.registry import Registry
from histoaudit.core.results import Check
from histoaudit.core.settings import Settings
from histoaudit.core.statuses import error_in, error_of_call
from histoaudit.core.store import Store
from histoaudit.v1 import gateway_pb2 as pb
from histoaudit.v1.gateway_pb2_grpc import GatewayServiceStub
from tests.support.certificates import Certificates
from tests.support.models import put_network, register
from tests.support.needs import HISTOAUDIT
from tests.support.servers import free_port, running, wait_for

TENANT = "north"
MODEL = "tumour"  # inconclusive, and shown to localise: it scores and gives heatmaps
RECIPE = TileRecipe(size_px=64, mpp=2.0, stain="none")
LOCALISED = Check(kind="region", subject="truth", outcome="pass", reason_code="localises", detail="")


class Caller:
    def __init__(self, channel):
        self.stub, self.operations = GatewayServiceStub(channel), operations_pb2_grpc.OperationsStub(channel)

    def upload(self, source, name=""):
        data = source if isinstance(source, bytes) else Path(source).read_bytes()
        sha256 = hashlib.sha256(data).hexdigest()
        assert self.stub.UploadFile(upload_messages(data, sha256)).upload.complete
        return pb.File(sha256=sha256, name=name)

    def upload_folder(self, folder):
        return [self.upload(each, each.relative_to(folder).as_posix()) for each in folder.rglob("*") if each.is_file()]

    def get(self, operation):
        return self.operations.GetOperation(operations_pb2.GetOperationRequest(name=operation.name))

    def wait(self, operation):
        for _ in range(60):
            operation = self.operations.WaitOperation(operations_pb2.WaitOperationRequest(name=operation.name))
            if operation.done:
                return operation
        raise TimeoutError(operation)

    def result(self, operation, kind=pb.ScoreSlideResponse):
        """Raises the operation's error."""
        if (operation := self.wait(operation)).HasField("error"):
            raise error_in(operation.error)
        response = kind()
        assert operation.response.Unpack(response)
        return response

    def score(self, *files, model=MODEL, **fields):
        return self.stub.ScoreSlide(pb.ScoreSlideRequest(model=model, slide=pb.Slide(files=files), **fields))

    def fetch(self, operation, name):
        request = pb.FetchResultRequest(operation=operation.name, name=name)
        return b"".join(each.data for each in self.stub.FetchResult(request))


def upload_messages(data, sha256, start=0, end=None, chunk_bytes=1_000_000):
    yield pb.UploadFileRequest(sha256=sha256, size_bytes=len(data), offset_bytes=start)
    for offset in range(start, end := end or len(data), chunk_bytes):
        yield pb.UploadFileRequest(data=data[offset : min(offset + chunk_bytes, end)])


class Gateway:
    """`certificates.caller(role, tenant)` is a folder for HISTOAUDIT_TLS_DIR. Slides in `archive`/TENANT are open."""

    def __init__(self, folder, env):
        self.folder, self.certificates = folder, Certificates(folder / "certificates")
        self.address, self.archive, self.logs = f"127.0.0.1:{free_port()}", folder / "archive", []
        self.env = {"HISTOAUDIT_STORE": str(folder / "store"), "HISTOAUDIT_TLS_DIR": str(self.certificates.service)}
        self.env |= {"HISTOAUDIT_ARCHIVE": str(self.archive), "XDG_DATA_HOME": str(folder / "data"), **env}
        self._server, self._channels = ExitStack(), ExitStack()

    def start(self, service="all"):
        self.logs.append(log := self.folder / f"serve-{len(self.logs)}.log")
        command = [HISTOAUDIT, "serve", service, "--listen", self.address]
        self.process = self._server.enter_context(running(command, self.env, log))
        wait_for(lambda: re.search("^Serving", log.read_text(), re.MULTILINE), self.process, log, 600)

    def stop(self):
        self._channels.close()
        self._server.close()

    def store(self, tenant=TENANT):
        stated = {name.removeprefix("HISTOAUDIT_").lower(): value for name, value in self.env.items()}
        return Store.open(Settings(tenant=tenant, **{k: v for k, v in stated.items() if k.startswith(("store", "s3"))}))

    def caller(self, role, tenant=TENANT):
        return Caller(self._channels.enter_context(open_channel(self.address, self.certificates.caller(role, tenant))))

    def register(self, name=MODEL, tenant=TENANT, recipe=RECIPE, localises=True, within=None, network=(), **audit):
        """A seeded ResNet-18, or `network` (an architecture and a module), under the audit of a table.

        `audit` replaces fields of that audit.
        """
        store = self.store(tenant)
        model = register(store, name, [put_network(store, recipe, 0, *network)], recipe)
        audit["checks"] = audit.get("checks", model.audit.checks) + [LOCALISED] * localises
        changes = {"audit": model.audit.model_copy(update=audit)}
        model = model.model_copy(update=changes | {"predictor": model.predictor.model_copy(update={"within": within})})
        Registry(store).put(model)
        return model


@contextmanager
def running_gateway(folder, env=None, service="all"):
    """With the model MODEL registered for TENANT."""
    served = Gateway(folder, env or {})
    try:
        served.register()
        served.start(service)
        yield served
    finally:
        served.stop()


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with running_gateway(tmp_path_factory.mktemp("gateway")) as served:
        yield served


@contextmanager
def refused(code, reason, field=None):
    """Yields a list that holds the error afterwards."""
    errors = []
    with pytest.raises(grpc.RpcError) as raised:
        yield errors
    errors.append(error := error_of_call(raised.value, "The gateway"))
    assert (raised.value.code().name, error.reason) == (code, reason), error
    assert field in (None, error.field)
