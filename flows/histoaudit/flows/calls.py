"""Service calls as Prefect tasks: fanned out, and retried when a service or the store is away."""

import math
import queue
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from google.protobuf.message import Message
from prefect import State, task
from prefect.cache_policies import NO_CACHE
from prefect.futures import PrefectFuture

from histoaudit.core.calls import Call, current_call
from histoaudit.core.client import LOST_AT_WORK
from histoaudit.core.errors import HistoauditError, UnavailableError
from histoaudit.core.patience import Patience
from histoaudit.core.progress import OnProgress
from histoaudit.core.replicas import LOOK_UP_EVERY_S
from histoaudit.core.stages import Manifest, Outcome
from histoaudit.flows.failures import discreetly
from histoaudit.flows.session import current_session

RETRY_DELAYS_S = [0.25, 0.5, 1.0, 2.0, 3.0]  # the last repeats; Prefect cannot cancel a pause, so it is short
MAX_LOSSES = 8  # of a replica in the middle of one call, which may be what kills them

Tolerate = Callable[[HistoauditError], bool]
Result = Outcome | HistoauditError


class Errand:
    """One request, over all its attempts. The result stays here, where Prefect neither walks nor keeps it."""

    def __init__(self, request: Message, on_progress: OnProgress, tolerate: Tolerate) -> None:
        self._request, self._on_progress, self._tolerate = request, on_progress, tolerate
        self._patience, self._losses = Patience(), 0
        self.result: Result

    def attempt(self) -> None:
        try:
            self.result = discreetly(current_session().store, self._call)
        except UnavailableError as error:
            self._losses += error.reason == LOST_AT_WORK
            if self._losses >= MAX_LOSSES or self._patience.has_run_out():
                raise GivenUpError(str(error), error.reason) from None
            raise
        self._on_progress(1, 1)

    def _call(self) -> Result:
        session = current_session()
        try:
            output = session.client.call_when_free(self._request, self._heard)
        except HistoauditError as error:
            if self._tolerate(error):
                return error.with_traceback(None)
            raise
        session.on_output(self._request, output.manifest)
        return Outcome(output.manifest, session.store.get_json(output.manifest, Manifest), output.reused)

    def _heard(self, done: int, total: int) -> None:
        self._patience.renew()
        self._on_progress(done, total)


class GivenUpError(UnavailableError):
    """What a call needs stayed away for too long."""


def _is_passing_fault(task: Any, task_run: Any, state: State[Any]) -> bool:
    return isinstance(state.data, UnavailableError) and not isinstance(state.data, GivenUpError)


@task(
    retry_delay_seconds=RETRY_DELAYS_S,
    retry_condition_fn=_is_passing_fault,
    cache_policy=NO_CACHE,  # the store is the cache
    persist_result=False,
)
def call_service(errand: Errand, call: Call) -> None:
    with call.active():
        errand.attempt()


def as_finished(step: str, requests: Sequence[Any], tolerate: Tolerate) -> Generator[tuple[int, Result]]:
    """Each request's number and result, as soon as it is there. An error that is not tolerated ends the rest.

    Only as many tasks exist as fill the replicas that there are now, so memory does not grow with the requests.
    """
    session, patience_s = current_session(), current_call().patience_s
    if not requests:
        return
    named = call_service.with_options(
        name=requests[0].DESCRIPTOR.name.removesuffix("Request"),
        retries=len(RETRY_DELAYS_S) + MAX_LOSSES + math.ceil(patience_s / RETRY_DELAYS_S[-1]),
    )
    waiting = _alike(requests)[::-1]
    session.monitor.begin(step, len(waiting))
    under_way: dict[PrefectFuture[None], tuple[list[int], Errand]] = {}
    finished: queue.SimpleQueue[PrefectFuture[None]] = queue.SimpleQueue()
    with _own_call() as call:
        while waiting or under_way:
            while waiting and len(under_way) < session.parallel_calls * session.client.count_replicas(requests[0]):
                numbers = waiting.pop()
                errand = Errand(_addressed(requests[numbers[0]]), session.monitor.part(step), tolerate)
                under_way[future := named.submit(errand, call)] = numbers, errand
                future.add_done_callback(finished.put)
            with suppress(queue.Empty):
                numbers, errand = under_way.pop(future := finished.get(timeout=LOOK_UP_EVERY_S))
                future.result()
                if isinstance(errand.result, Outcome):
                    session.journal.note(step, requests[numbers[0]], errand.result, len(numbers))
                for number in numbers:
                    yield number, errand.result


def fan_out_tolerating(step: str, requests: Sequence[Any], tolerate: Tolerate) -> list[Result]:
    """Results in the order of the requests."""
    results = dict(as_finished(step, requests, tolerate))
    return [results[number] for number in range(len(requests))]


def fan_out(step: str, requests: Sequence[Any]) -> list[Outcome]:
    results = fan_out_tolerating(step, requests, lambda error: False)
    return [each for each in results if isinstance(each, Outcome)]


def _alike(requests: Sequence[Message]) -> list[list[int]]:
    """Two tasks may need the very same model, and neither call would find the other's output in time."""
    numbers: dict[bytes, list[int]] = {}
    for number, request in enumerate(requests):
        numbers.setdefault(request.SerializeToString(deterministic=True), []).append(number)
    return list(numbers.values())


def _addressed(request: Any) -> Message:
    session = current_session()
    request.tenant = session.store.tenant
    if hasattr(request, "under_audit"):
        request.under_audit = session.under_audit
    message: Message = request
    return message


@contextmanager
def _own_call() -> Iterator[Call]:
    """It ends with the block, or Prefect would wait for every task under way. It has no patience: Prefect retries."""
    call = Call(current_call().request_id)
    try:
        with current_call().on_end(call.end):
            yield call
    finally:
        call.end()
