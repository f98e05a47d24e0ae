"""Takes flow runs from Prefect, and runs each on a thread.

Prefect's own workers start a process for each run, which would cost every slide seconds of imports.
"""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from uuid import UUID

import grpc
from prefect.client.orchestration import get_client
from prefect.exceptions import Abort, ObjectNotFound
from prefect.flow_engine import run_flow

from histoaudit.core.calls import Call
from histoaudit.core.client import Client
from histoaudit.core.errors import HistoauditError, InputError, UnavailableError
from histoaudit.core.flow_runs import TAKEN, WAITING, FlowRun, FlowRuns
from histoaudit.core.logs import log_event, log_fault
from histoaudit.core.operations import Method, StoredOperation
from histoaudit.core.servicer import Servicer
from histoaudit.core.settings import Settings
from histoaudit.worker.archived_studies import operation_for
from histoaudit.worker.job import CURRENT_JOB, SIGNS_OF_LIFE, Job
from histoaudit.worker.operation_flows import flow_of, register_deployments
from histoaudit.worker.silences import Silences

POLL_EVERY_S = 0.5
SUPERVISE_EVERY_S = 1
MAX_ATTEMPTS = 3
STOP_WITHIN_S = 5
TAKEN_OVER = "TAKEN_OVER"  # in place of a state: the run is another's, so this job leaves it alone
STATE_OF_ENDING = {"SUCCEEDED": "COMPLETED", "FAILED": "FAILED", "CANCELLED": "CANCELLED"}


class Runner(Servicer):
    """It has no calls of its own, but is served for its health and metrics."""

    def __init__(self, settings: Settings, client: Client, is_alone: bool) -> None:
        """`is_alone`: there is no other worker, so a run that this one does not have is lost."""
        super().__init__(settings)
        self._client, self._flow_runs = client, FlowRuns()
        self._silences = Silences(0 if is_alone else settings.worker_lost_s)
        self._deployments: dict[str, Method] = {}
        self._jobs: dict[str, tuple[Job, threading.Thread]] = {}  # by flow run
        self._attempts: dict[str, int] = {}  # which attempt at its run each job is
        # A study takes hours, so it must not keep slides or short audits waiting.
        self._places: dict[tuple[Method, ...], int] = {
            ("ScoreSlide",): settings.slides_at_once,
            ("StartStudy",): 1,
            ("ValidateStudy", "AuditTable"): 1,
        }
        self._wake, self._taking, self._over = threading.Event(), True, False

    def register(self, server: grpc.Server) -> None:
        pass

    def check_ready(self) -> None:
        super().check_ready()
        self._flow_runs.deployment("ScoreSlide")
        self._client.check_ready()

    @contextmanager
    def working(self, grace_s: float) -> Iterator[None]:
        """What has not finished `grace_s` after the block goes back to the queue."""
        self._flow_runs.count_unfinished(self.settings.tenant)  # a clear error if Prefect is away
        self._deployments = register_deployments(self.settings.tenant)
        loop = threading.Thread(target=self._loop, name="histoaudit-runner", daemon=True)
        loop.start()
        try:
            yield
        finally:
            self._taking = False
            self._join_jobs(grace_s)
            for job, _ in list(self._jobs.values()):
                job.stop("SCHEDULED")
            self._join_jobs(STOP_WITHIN_S)
            self._over = True
            self._wake.set()
            loop.join()

    def _join_jobs(self, timeout_s: float) -> None:
        until = time.monotonic() + timeout_s
        for _, thread in list(self._jobs.values()):
            thread.join(max(until - time.monotonic(), 0))

    def _loop(self) -> None:
        supervised_at = 0.0
        while not self._over:
            self._wake.clear()
            self._jobs = {run: pair for run, pair in self._jobs.items() if not pair[0].is_over}
            with _logged():
                for job, _ in self._jobs.values():
                    job.tell_progress()
            with _logged():
                idle_s = self.settings.worker_lost_s / SIGNS_OF_LIFE
                if time.monotonic() - supervised_at > (SUPERVISE_EVERY_S if self._jobs else idle_s):
                    supervised_at = time.monotonic()
                    self._supervise()
            with _logged():
                self._take_runs()
            self._wake.wait(POLL_EVERY_S)

    def _take_runs(self) -> None:
        """One question to Prefect for all the kinds that have a free place."""
        while self._taking:
            busy = [job.started.method for job, _ in self._jobs.values()]
            free = [kinds for kinds, places in self._places.items() if sum(map(busy.count, kinds)) < places]
            deployments = [each for each, method in self._deployments.items() if any(method in kinds for kinds in free)]
            if not (deployments and (waiting := self._flow_runs.oldest(deployments, WAITING, 1))):
                return
            if not self._flow_runs.propose(waiting[0].id, "PENDING")[0]:
                return
            self._begin(waiting[0])

    def _begin(self, run: FlowRun) -> None:
        operation = self._operation_of(run)
        if operation and run.study:  # Prefect's "Retry" runs it again, as the archive now has it
            for record in ("candidates", "ending"):
                operation.store.delete(operation.key(record))
        if not (operation and (started := operation.started())):
            self._flow_runs.propose(run.id, "CANCELLED", force=True)
            return
        if ending := operation.ending():  # it was cancelled while it waited
            self._flow_runs.propose(run.id, STATE_OF_ENDING[ending.state], force=True)
            return
        if run.id in self._jobs:  # another worker gave this one up for lost
            self._jobs[run.id][0].stop(TAKEN_OVER)
        job = Job(self.settings, self.store_of(run.tenant), self._client, operation, started)
        thread = threading.Thread(target=self._run, args=(run, job), name="histoaudit-flow", daemon=True)
        thread.start()
        log_event("operation_taken", operation=operation.id, attempt=run.attempts + 1)
        self._attempts = {each: self._attempts[each] for each in self._jobs} | {run.id: run.attempts + 1}
        self._jobs = self._jobs | {run.id: (job, thread)}
        job.tell_progress()

    def _run(self, run: FlowRun, job: Job) -> None:
        CURRENT_JOB.set(job)
        began, operation = time.monotonic(), job.operation
        with job.call.active(), _logged(), suppress(ObjectNotFound):  # if deleted as soon as it had its result
            with get_client(sync_client=True) as prefect:
                flow_run = prefect.read_flow_run(UUID(run.id))
            try:
                run_flow(flow_of(job.started.method), flow_run, return_type="state")
            except Abort:  # by the flow, which was told to stop, or by Prefect, where it is being cancelled
                job.stop("CANCELLED")
        with Call(job.call.request_id).active(), _logged():  # the job's own call has ended
            if job.stopped_as == "CANCELLED" or (job.stopped_as == "SCHEDULED" and not operation.ending()):
                self._release(run, operation, job.stopped_as)
            state = ending.state if (ending := operation.ending()) else "LEFT"
            facts = {"tenant": run.tenant, "operation": operation.id, "method": job.started.method}
            log_event("operation", logging.INFO, **facts, state=state, seconds=round(time.monotonic() - began, 2))
        job.is_over = True
        self._wake.set()

    def _supervise(self) -> None:
        """Stops what was cancelled, and takes back what a dead worker left."""
        try:
            runs = self._flow_runs.oldest(self._deployments, TAKEN)
            for run in runs:
                self._stop_if_unwanted(run)
            others = {
                run.id: (run, each) for run in runs if run.id not in self._jobs and (each := self._operation_of(run))
            }
            signs = {
                run.id: (run.since, progress.at if (progress := each.progress()) else None)
                for run, each in others.values()
            }
        except UnavailableError:
            self._silences.start_over()
            raise
        for run, operation in (others[each] for each in self._silences.lost_among(signs)):
            log_event("worker_lost", logging.WARNING, operation=operation.id, attempts=run.attempts)
            if ending := operation.ending():  # it died before it told Prefect
                self._flow_runs.propose(run.id, STATE_OF_ENDING[ending.state], force=True)
                continue
            again = "SCHEDULED" if run.attempts < MAX_ATTEMPTS else "CRASHED"
            self._release(run, operation, "CANCELLED" if run.state == "CANCELLING" else again)

    def _stop_if_unwanted(self, run: FlowRun) -> None:
        if run.id in self._jobs and run.attempts > self._attempts[run.id]:
            self._jobs[run.id][0].stop(TAKEN_OVER)
        elif run.id in self._jobs and run.state == "CANCELLING":
            self._jobs[run.id][0].stop("CANCELLED")

    def _release(self, run: FlowRun, operation: StoredOperation, state: str) -> None:
        if state == "CANCELLED":
            operation.cancel()
        elif state == "CRASHED":
            operation.fail(HistoauditError(f"{MAX_ATTEMPTS} workers died while they had it.", "worker_died"))
        operation.store.delete(operation.key("progress"))
        self._flow_runs.propose(run.id, state, force=True)

    def _operation_of(self, run: FlowRun) -> StoredOperation | None:
        """None for a run that somebody started by hand, with other parameters."""
        with suppress(InputError):
            store = self.store_of(run.tenant)
            operation = operation_for(store, run) if run.study else StoredOperation(store, run.operation)
            operation.started()
            return operation
        return None


@contextmanager
def _logged() -> Iterator[None]:
    """The store or Prefect may be away for a while. The next round puts right what this one left."""
    try:
        yield
    except HistoauditError as error:
        log_event("worker_waits", logging.WARNING, reason=error.reason)
    except Exception as error:
        log_fault(error)
