"""`histoaudit serve all`: the gateway here, and a Prefect server and a worker as children that end with it.

The worker is a process of its own, so that its work never holds up a status call and its crash ends no upload.
"""

import fcntl
import logging
import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_data_path

from histoaudit.api.services import private_socket, serve_gateway
from histoaudit.core.addresses import require_protected
from histoaudit.core.blobs import open_blobs
from histoaudit.core.client import open_channel, require_serving
from histoaudit.core.errors import InputError, UnavailableError
from histoaudit.core.files import PRIVATE_FOLDER, make_output_folder
from histoaudit.core.health import LIVENESS
from histoaudit.core.logs import log_event
from histoaudit.core.settings import Settings
from histoaudit.core.store import digest_of
from histoaudit.core.tls import read_credentials
from histoaudit.flows.prefect_server import PrivateServer, bypass_proxy, private_server

LOOK_EVERY_S = 0.5
RESTART_AFTER_S = 2
EXIT_WITHIN_S = 15  # after the grace


@contextmanager
def serve_all(listen: str, settings: Settings, grace_s: float, stop: threading.Event) -> Iterator[str]:
    """Sets `stop`, and then raises, if the Prefect server dies."""
    require_protected(listen, settings.tls_dir)
    if settings.tls_dir:
        read_credentials(settings.tls_dir)
    open_blobs(settings).check()
    with _own_folder(settings) as home, private_server(home) as prefect, private_socket() as socket:
        for name in [name for name in os.environ if name.startswith("PREFECT_")]:
            if "ANALYTICS" not in name and "TELEMETRY" not in name:
                del os.environ[name]
        os.environ.update(
            HISTOAUDIT_STORE=str(settings.store),
            PREFECT_HOME=str(home),
            PREFECT_API_URL=prefect.api_url,
            PREFECT_API_AUTH_STRING=prefect.auth_string,
        )
        bypass_proxy()
        settings = settings.model_copy(update={"access_log": settings.access_log or home / "access.log"})
        worker = _kept_running(socket, home / "scratch", grace_s, prefect, stop)
        with worker, serve_gateway(listen, settings, grace_s) as address:
            yield address
        if prefect.process.poll() is not None:
            raise UnavailableError(f"The Prefect server stopped. See {prefect.log}.", "prefect_unavailable")


@contextmanager
def _own_folder(settings: Settings) -> Iterator[Path]:
    """For Prefect's database, the access log and the worker's temporary files. One server has it."""
    store = str(settings.store)
    home = Path(store).expanduser().absolute() / ".gateway"
    if "://" in store:
        home = user_data_path("histoaudit") / f"gateway-{digest_of([settings.s3_endpoint, store])[:12]}"
    make_output_folder(home, PRIVATE_FOLDER)
    with (home / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another 'serve all' has the store {store}. Stop it first.", "store_in_use") from None
        yield home


@contextmanager
def _kept_running(
    socket: str, scratch: Path, grace_s: float, prefect: PrivateServer, stop: threading.Event
) -> Iterator[None]:
    def start() -> subprocess.Popen[bytes]:
        shutil.rmtree(scratch, ignore_errors=True)  # a worker that was killed leaves its copies of slides
        make_output_folder(scratch, PRIVATE_FOLDER)
        # -P: or a file such as random.py in the working folder would be imported in place of a library.
        command = [sys.executable, "-P", "-m", "histoaudit.worker.process", socket, str(grace_s)]
        environment = os.environ | {"TMPDIR": str(scratch)}
        return subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, start_new_session=True)

    prefect.wait_until_ready()
    worker = start()

    def watch() -> None:
        nonlocal worker
        while not stop.wait(LOOK_EVERY_S):
            if prefect.process.poll() is not None:
                stop.set()
            elif (status := worker.poll()) is not None:
                log_event("worker_died", logging.ERROR, status=status)
                if not stop.wait(RESTART_AFTER_S):
                    worker = start()
        worker.terminate()  # it drains while the gateway does

    watcher = threading.Thread(target=watch, name="histoaudit-watch")
    try:
        _wait_until_ready(worker, socket, stop)
        watcher.start()
        yield
    finally:
        stop.set()
        watcher.join() if watcher.is_alive() else worker.terminate()
        with suppress(subprocess.TimeoutExpired):
            worker.wait(grace_s + EXIT_WITHIN_S)
        worker.kill()
        worker.wait()
        shutil.rmtree(scratch, ignore_errors=True)


def _wait_until_ready(worker: subprocess.Popen[bytes], socket: str, stop: threading.Event) -> None:
    """Until it answers at all: a service that it needs may come later."""
    with open_channel(socket) as channel:
        while not stop.wait(LOOK_EVERY_S):
            if worker.poll() is not None:
                raise UnavailableError("The worker did not start. Its error is above.", "no_worker")
            with suppress(UnavailableError):
                require_serving(channel, LIVENESS, "The worker")
                return
