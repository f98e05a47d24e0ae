"""A Prefect server of our own: on loopback, behind a password, and gone when its parent is.

Prefect's own temporary server has no password, outlives a killed parent, and starts only at the first flow call.
This one starts while the rest of the program is still importing.
"""

import asyncio
import gc
import os
import secrets
import socket
import sqlite3
import subprocess
import sys
import threading
import urllib.request
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from histoaudit.core.errors import HistoauditError, InputError, StoreError, UnavailableError
from histoaudit.core.files import write_atomically
from histoaudit.core.scratch import require_temporary_room, temporary_folder

START_TIMEOUT_S = 180


@dataclass(frozen=True)
class PrivateServer:
    api_url: str
    auth_string: str
    log: Path
    process: subprocess.Popen[bytes]

    def wait_until_ready(self) -> None:
        # The socket already listens, so this request simply waits for the server to accept it.
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            without_proxy.open(f"{self.api_url}/health", timeout=START_TIMEOUT_S).close()
        except OSError as error:
            raise UnavailableError(
                f"The Prefect server did not start ({error}):\n{self.log.read_text()[-2000:]}",
                "prefect_unavailable",
            ) from None


@contextmanager
def temporary_server() -> Iterator[PrivateServer]:
    require_temporary_room()
    with temporary_folder() as home, private_server(home, is_lasting=False) as server:
        try:
            yield server
        except InputError, StoreError:
            raise
        except Exception:
            require_temporary_room()  # Prefect has many ways to fail when its database is full, and none says so
            raise


@contextmanager
def private_server(home: Path, is_lasting: bool = True) -> Iterator[PrivateServer]:
    """Its database stays in `home`. Its port and password are new each time.

    One that is not lasting runs none of Prefect's background services, which keep a history that nobody would read.
    """
    auth_string, log = f"histoaudit:{secrets.token_urlsafe()}", home / "server.log"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")} | {
        "PREFECT_HOME": str(home),
        "PREFECT_SERVER_API_AUTH_STRING": auth_string,
        "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": "false",  # _prepare_database does
        "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
    }
    with socket.create_server(("127.0.0.1", 0)) as listener, log.open("wb") as output:
        port = listener.getsockname()[1]
        process = subprocess.Popen(
            [sys.executable, "-m", __name__, str(listener.fileno()), "on" if is_lasting else "off"],
            pass_fds=[listener.fileno()],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=environment,
            cwd=home,
            start_new_session=True,  # Ctrl-C must leave it up while the flow records how it ended
        )
    with process:
        try:
            yield PrivateServer(f"http://127.0.0.1:{port}/api", auth_string, log, process)
        finally:
            process.kill()


def bypass_proxy() -> None:
    """Prefect's client would send the run, and the server's password, to a lab's proxy."""
    bypassed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if bypassed != "*" and "127.0.0.1" not in bypassed:
        os.environ.update(dict.fromkeys(("no_proxy", "NO_PROXY"), f"{bypassed},127.0.0.1".lstrip(",")))


def end_with_parent() -> None:
    """For a child whose standard input is a pipe that its parent holds."""

    def watch() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()


def _prepare_database(database: Path) -> None:
    """Prefect makes even an empty one by replaying all its migrations, which is most of its start. So one is kept."""
    from prefect import __version__
    from prefect.server.database import provide_database_interface

    empty, is_new = user_cache_path("histoaudit") / f"prefect-{__version__}.db", not database.exists()
    if is_new:
        with suppress(OSError, sqlite3.Error), closing(sqlite3.connect(":memory:")) as kept:
            kept.deserialize(data := empty.read_bytes() or b"empty")
            if kept.execute("PRAGMA integrity_check").fetchone() == ("ok",):
                write_atomically(database, data)
                return
    asyncio.run(provide_database_interface().create_db())
    if is_new:
        with suppress(HistoauditError, sqlite3.Error), closing(sqlite3.connect(database)) as made:
            made.execute("VACUUM INTO ?", [str(copy := database.with_suffix(".empty"))])
            write_atomically(empty, copy.read_bytes())
            copy.unlink()


def _serve(listener_fd: int, services: Any) -> None:
    end_with_parent()
    gc.disable()  # all that is imported stays

    import uvicorn
    from prefect.server.api.server import create_app

    _prepare_database(Path(os.environ["PREFECT_HOME"], "prefect.db"))
    config = uvicorn.Config(create_app(ephemeral=True), log_level="error", lifespan=services)
    gc.freeze()
    gc.enable()
    uvicorn.Server(config).run([socket.socket(fileno=listener_fd)])


if __name__ == "__main__":
    _serve(int(sys.argv[1]), sys.argv[2])
