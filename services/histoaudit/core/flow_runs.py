"""Operations' flow runs, through Prefect's REST API, so that the gateway's image needs no Prefect."""

import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

import httpx

from histoaudit.core.calls import current_call
from histoaudit.core.errors import BusyError, InputError, UnavailableError
from histoaudit.core.logs import log_event
from histoaudit.core.operations import Method, now

DEPLOYMENT = "gateway"
FLOWS: dict[Method, str] = {
    "ScoreSlide": "histoaudit-score-slide",
    "ValidateStudy": "histoaudit-validate-study",
    "StartStudy": "histoaudit-run-study",
    "AuditTable": "histoaudit-audit-table",
}
WAITING, TAKEN = ("SCHEDULED",), ("PENDING", "RUNNING", "CANCELLING")
TIMEOUT_S = 30
CLOCK_SKEW = timedelta(seconds=30)
MAX_ATTEMPTS, RETRY_STEP_S = 12, 0.05
# After a burst, the pool can hold several connections that Prefect has closed.
CLOSED_CONNECTION = (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError)


@dataclass(frozen=True)
class FlowRun:
    id: str
    tenant: str
    operation: str
    state: str
    since: datetime
    attempts: int
    study: str = ""  # in place of the operation, if a person started it

    @property
    def is_over(self) -> bool:
        return self.state in ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")


class FlowRuns:
    def __init__(self) -> None:
        if not (url := os.environ.get("PREFECT_API_URL")):
            raise InputError(
                "Set PREFECT_API_URL to the Prefect server, or use 'histoaudit serve all', which starts one.",
                "no_prefect",
            )
        user, _, password = os.environ.get("PREFECT_API_AUTH_STRING", "").partition(":")
        self._http = httpx.Client(base_url=url, auth=(user, password) if user else None, timeout=TIMEOUT_S)
        self._deployments: dict[Method, str] = {}  # as last looked up

    def deployment(self, method: Method) -> str:
        if found := self._call("GET", f"deployments/name/{FLOWS[method]}/{DEPLOYMENT}"):
            self._deployments[method] = str(found["id"])
            return self._deployments[method]
        raise UnavailableError(
            "No worker has registered its deployments. Start 'histoaudit serve worker'.", "no_worker"
        )

    def start(self, method: Method, tenant: str, operation: str) -> FlowRun:
        """Returns the operation's flow run if it already has one."""
        body = {
            "name": operation[:16],
            "parameters": {"tenant": tenant, "operation": operation},
            "idempotency_key": operation,
            "tags": [_tag(tenant)],
        }
        known = self._deployments.get(method)  # Prefect may have lost it since
        run = known and self._call("POST", f"deployments/{known}/create_flow_run", body)
        return _parsed(run or self._call("POST", f"deployments/{self.deployment(method)}/create_flow_run", body))

    def find(self, run: str) -> FlowRun | None:
        found = self._call("GET", f"flow_runs/{run}")
        return _parsed(found) if found else None

    def count_unfinished(self, tenant: str) -> int:
        runs = {**_in_states([*WAITING, *TAKEN]), "tags": {"all_": [_tag(tenant)]}}
        return int(self._call("POST", "flow_runs/count", {"flow_runs": runs}))

    def oldest(self, deployments: Iterable[str], states: Sequence[str], most: int | None = None) -> list[FlowRun]:
        """Not those that a person has scheduled for later."""
        runs = {**_in_states(states), "deployment_id": {"any_": list(deployments)}}
        runs["expected_start_time"] = {"before_": (now() + CLOCK_SKEW).isoformat()}
        body = {"flow_runs": runs, "sort": "EXPECTED_START_TIME_ASC"} | ({"limit": most} if most else {})
        return [_parsed(each) for each in self._call("POST", "flow_runs/filter", body)]

    def propose(self, run: str, state: str, force: bool = False) -> tuple[bool, str]:
        """Whether Prefect took the state, and the one that the run is in if it says. Of two workers, one is refused."""
        answer = self._call("POST", f"flow_runs/{run}/set_state", {"state": {"type": state}, "force": force}) or {}
        return answer.get("status") == "ACCEPT", (answer.get("state") or {}).get("type", "")

    def delete(self, run: str) -> None:
        for artifact in self._call("POST", "artifacts/filter", {"artifacts": {"flow_run_id": {"any_": [run]}}}):
            self._call("DELETE", f"artifacts/{artifact['id']}")
        self._call("DELETE", f"flow_runs/{run}")

    def _call(self, verb: str, path: str, body: object = None) -> Any:
        """None for what does not exist. Prefect answers 503 whenever two writers meet, and expects a retry."""
        for attempt in range(MAX_ATTEMPTS):
            try:
                response = self._http.request(verb, path, json=body)
                if (status := response.status_code) in (httpx.codes.NOT_FOUND, httpx.codes.NO_CONTENT):
                    return None
                if response.is_success:
                    return response.json()
                cause, is_busy, is_closed = f"status {status}", status == httpx.codes.SERVICE_UNAVAILABLE, False
            except (httpx.HTTPError, ValueError) as error:
                cause, is_busy, is_closed = type(error).__name__, False, isinstance(error, CLOSED_CONNECTION)
            if attempt and not (is_busy or is_closed):
                break
            current_call().sleep(RETRY_STEP_S * attempt)
        log_event("prefect_unavailable", logging.WARNING, cause=cause)
        if is_busy:
            raise BusyError("The queue of operations is overloaded. Try again later.", "prefect_busy")
        raise UnavailableError(
            f"The Prefect server did not answer ({cause}). Check PREFECT_API_URL and PREFECT_API_AUTH_STRING.",
            "prefect_unavailable",
        )


def _tag(tenant: str) -> str:
    return f"histoaudit-tenant:{tenant}"


def _in_states(states: Sequence[str]) -> dict[str, Any]:
    return {"state": {"type": {"any_": states}}}


def _parsed(run: dict[str, Any]) -> FlowRun:
    tenant, operation, study = (str(run["parameters"].get(name, "")) for name in ("tenant", "operation", "study"))
    since = datetime.fromisoformat(run["state"]["timestamp"])
    return FlowRun(run["id"], tenant, operation, run["state_type"], since, run["run_count"], study)
