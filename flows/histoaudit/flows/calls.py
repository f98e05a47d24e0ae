"""Service calls as Prefect tasks: fanned out, and retried when a service or the store is away."""

from collections.abc import Callable, Sequence
from typing import Any

from google.protobuf.message import Message
from prefect import State, task
from prefect.cache_policies import NO_CACHE
from prefect.futures import as_completed
from prefect.utilities.annotations import quote

from histoaudit.core.errors import HistoauditError, UnavailableError
from histoaudit.core.progress import OnProgress
from histoaudit.core.stages import Manifest, Outcome
from histoaudit.flows.failures import discreetly
from histoaudit.flows.session import current_session

RETRY_DELAYS_S = [1.0, 2.0, 4.0, 8.0, 15.0]

Tolerate = Callable[[HistoauditError], bool]


def _is_passing_fault(task: Any, task_run: Any, state: State[Any]) -> bool:
    return isinstance(state.data, UnavailableError)


@task(
    retries=len(RETRY_DELAYS_S),
    retry_delay_seconds=RETRY_DELAYS_S,
    retry_condition_fn=_is_passing_fault,
    cache_policy=NO_CACHE,  # the store is the cache
    persist_result=False,
)
def call_service(request: Message, on_progress: OnProgress, tolerate: Tolerate) -> tuple[Outcome | HistoauditError]:
    """The result is wrapped, since Prefect takes a returned exception for a failure."""
    session = current_session()

    def call() -> Outcome | HistoauditError:
        try:
            output = session.client.call_when_free(request, on_progress)
        except HistoauditError as error:
            if tolerate(error):
                return error
            raise
        session.on_output(request, output.manifest)
        return Outcome(output.manifest, session.store.get_json(output.manifest, Manifest), output.reused)

    result = discreetly(session.store, call)
    on_progress(1, 1)
    return quote(result)


def fan_out_tolerating(step: str, requests: Sequence[Any], tolerate: Tolerate) -> list[Outcome | HistoauditError]:
    """Results in the order of the requests. An error that is not tolerated is raised as soon as it happens."""
    session = current_session()
    if not requests:
        return []
    named = call_service.with_options(name=requests[0].DESCRIPTOR.name.removesuffix("Request"))
    # Two tasks may need the very same model, and neither call would find the other's output in time.
    keys = [request.SerializeToString(deterministic=True) for request in requests]
    session.monitor.begin(step, len(set(keys)))
    futures = {}
    for key, request in dict(zip(keys, requests, strict=True)).items():
        request.tenant = session.store.tenant
        if hasattr(request, "under_audit"):
            request.under_audit = session.under_audit
        futures[key] = named.submit(request, session.monitor.part(step), tolerate)
    for future in as_completed(list(futures.values())):
        future.result()
    results = [futures[key].result()[0] for key in keys]
    session.calls.update("reused" if each.reused else "computed" for each in results if isinstance(each, Outcome))
    return results


def fan_out(step: str, requests: Sequence[Any]) -> list[Outcome]:
    results = fan_out_tolerating(step, requests, lambda error: False)
    return [each for each in results if isinstance(each, Outcome)]
