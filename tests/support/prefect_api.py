"""What a person does in Prefect's UI, through the REST API that the UI calls."""

import time

import httpx


class PrefectApi:
    def __init__(self, url, auth_string):
        self.http = httpx.Client(base_url=url, auth=tuple(auth_string.split(":", 1)), trust_env=False, timeout=60)

    def close(self):
        self.http.close()

    def start_study(self, study, tenant, **options):
        deployment = self._call("GET", "deployments/name/histoaudit-run-study/archive")["id"]
        body = {"parameters": {"study": study, "tenant": tenant}, **options}
        return self._call("POST", f"deployments/{deployment}/create_flow_run", body)["id"]

    def retry(self, run):
        self._call("POST", f"flow_runs/{run}/set_state", {"state": {"type": "SCHEDULED", "name": "AwaitingRetry"}})

    def state(self, run):
        return self._call("GET", f"flow_runs/{run}")["state"]

    def ended(self, run, timeout_s=600):
        deadline = time.monotonic() + timeout_s
        while (state := self.state(run))["type"] in ("SCHEDULED", "PENDING", "RUNNING"):
            assert time.monotonic() < deadline, state
            time.sleep(0.3)
        return state

    def artifacts(self, run):
        found = self._call("POST", "artifacts/filter", {"artifacts": {"flow_run_id": {"any_": [run]}}})
        return [each["data"] for each in found]

    def _call(self, verb, path, body=None):
        for _ in range(20):  # Prefect answers 503 when two writers meet
            if (response := self.http.request(verb, path, json=body)).status_code != 503:
                break
            time.sleep(0.1)
        return response.raise_for_status().json()
