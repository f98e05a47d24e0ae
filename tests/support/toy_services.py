"""Servicers whose work a test decides."""

import threading
import time
from contextlib import contextmanager

import grpc

from histoaudit.core.calls import current_call
from histoaudit.core.client import open_channel
from histoaudit.core.server import serving
from histoaudit.core.servicer import Servicer
from histoaudit.core.settings import Settings
from histoaudit.core.stages import Product, Stage
from histoaudit.v1 import tiling_pb2, tiling_pb2_grpc

TOY = "histoaudit.v1.ToyService"
KINDS = ("Unary", "Upload", "Download")


def until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def settings_in(folder, **changes):
    return Settings(store=str(folder / "store"), **changes)


class Recording(Servicer):
    def __init__(self, settings):
        super().__init__(settings)
        self.codes = []

    def finished(self, call, code, reason):
        self.codes.append(code)


class Toy(Recording):
    """Public. It runs `work` in each kind of call, and answers with who called."""

    public = True

    def __init__(self, settings, work):
        super().__init__(settings)
        self.work, self.received = work, []

    def authorise(self, caller, method):
        pass

    def register(self, server):
        handlers = {
            "Unary": grpc.unary_unary_rpc_method_handler(self.unary),
            "Upload": grpc.stream_unary_rpc_method_handler(self.upload),
            "Download": grpc.unary_stream_rpc_method_handler(self.download),
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(TOY, handlers)])

    def unary(self, request, context):
        self.work()
        caller = current_call().caller
        return f"{caller.name} {caller.role} {caller.tenant}".encode()

    def upload(self, requests, context):
        for request in requests:
            self.received.append(request)
        return self.unary(b"", context)

    def download(self, request, context):
        yield b""
        yield self.unary(request, context)


class Waiting(Recording, tiling_pb2_grpc.TilingServiceServicer):
    """An inner service whose work goes on until it is released."""

    def __init__(self, settings):
        super().__init__(settings)
        self.release, self.started, self.completed = threading.Event(), [], 0

    def register(self, server):
        tiling_pb2_grpc.add_TilingServiceServicer_to_server(self, server)

    def TileSlide(self, request, context):
        def work(store, on_progress):
            self.started.append(current_call())
            while not self.release.wait(0.02):
                on_progress(0, 1)
            self.completed += 1
            return Stage("waiting", 1).run_once(store, {}, {}, lambda: Product({}))

        return self.answer(context, request.tenant, tiling_pb2.TileSlideResponse, work)


@contextmanager
def serving_toy(folder, work, **settings):
    toy = Toy(settings_in(folder, **settings), work)
    with serving({"toy": toy}, "127.0.0.1:0") as address, open_channel(address) as channel:
        yield toy, channel


def send(channel, kind="Unary", **options):
    method, options = f"/{TOY}/{kind}", {"timeout": 60} | options
    if kind == "Upload":
        return channel.stream_unary(method)(iter([b"a", b"b"]), **options)
    if kind == "Download":
        return b"".join(channel.unary_stream(method)(b"", **options))
    return channel.unary_unary(method)(b"", **options)
