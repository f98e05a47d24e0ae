"""A worker's process: `histoaudit serve worker`, or the child of `serve all`."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from histoaudit.api.services import connect
from histoaudit.core.addresses import require_protected
from histoaudit.core.logs import log_as_json
from histoaudit.core.server import serving, stop_signal
from histoaudit.core.settings import Settings, load_settings
from histoaudit.flows.prefect_server import end_with_parent

NICENESS = 5  # so that on one machine the gateway answers at once while slides are scored


@contextmanager
def serve_worker(listen: str, settings: Settings, grace_s: float, is_alone: bool = False) -> Iterator[str]:
    """Services that have no address run here."""
    require_protected(listen, settings.tls_dir)
    os.environ["HISTOAUDIT_STORE"] = str(settings.store)  # where readers of slides look for uploads
    from histoaudit.worker.runner import Runner

    _silence_prefect()
    with connect(settings) as client:
        runner = Runner(settings, client, is_alone)
        with runner.working(grace_s), serving({"worker": runner}, listen) as address:
            yield address


def _silence_prefect() -> None:
    """Importing it has set up a console of its own."""
    log_as_json()
    for name in ("prefect", "prefect.flow_runs", "prefect.task_runs"):
        logger = logging.getLogger(name)
        logger.handlers = [each for each in logger.handlers if type(each).__name__ != "PrefectConsoleHandler"]
        logger.setLevel(logging.WARNING)


if __name__ == "__main__":
    end_with_parent()
    os.nice(NICENESS)
    log_as_json()
    with serve_worker(sys.argv[1], load_settings(), float(sys.argv[2]), is_alone=True):
        stop_signal().wait()
    os._exit(0)  # all is recorded, and unloading torch and Prefect takes seconds
