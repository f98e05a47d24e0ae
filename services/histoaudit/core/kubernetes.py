"""One secret of the Kubernetes namespace that this process runs in."""

import base64
import os
import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import httpx

from histoaudit.core.errors import InputError, UnavailableError
from histoaudit.core.files import require_file

TIMEOUT_S = 30
REMEDY_BY_STATUS = {
    403: "Let the service account get and patch it.",
    404: "Create it empty.",
}


class Secret:
    def __init__(self, name: str, account: Path) -> None:
        """`account` is the folder of a service account's files."""
        if not (host := os.environ.get("KUBERNETES_SERVICE_HOST")):
            raise InputError("This works only in a pod. Elsewhere, use 'histoaudit certificates service'.", "no_pod")
        token, namespace, authority = (account / each for each in ("token", "namespace", "ca.crt"))
        for file in (token, namespace, authority):
            require_file(file)
        port, path = int(os.environ["KUBERNETES_SERVICE_PORT"]), f"namespaces/{namespace.read_text()}/secrets/{name}"
        self._name, self._url = name, httpx.URL(scheme="https", host=host, port=port, path=f"/api/v1/{path}")
        self._headers = {"Authorization": f"Bearer {token.read_text()}", "Content-Type": "application/merge-patch+json"}
        self._trust = ssl.create_default_context(cafile=authority)
        self._trust.verify_flags &= ~ssl.VERIFY_X509_STRICT  # as kubectl: an authority need not state its key's usage

    def holds(self, key: str) -> bool:
        return key in self._call("GET").get("data", {})

    def add(self, files: Mapping[str, bytes]) -> None:
        self._call("PATCH", {"data": {name: base64.b64encode(data).decode() for name, data in files.items()}})

    def _call(self, verb: str, body: object = None) -> Any:
        try:
            response = httpx.request(
                verb,
                self._url,
                json=body,
                headers=self._headers,
                verify=self._trust,
                timeout=TIMEOUT_S,
                trust_env=False,
            )
            if remedy := REMEDY_BY_STATUS.get(response.status_code):
                raise InputError(f"The secret {self._name}: {response.reason_phrase}. {remedy}", "bad_secret")
            return response.raise_for_status().json()
        except httpx.HTTPError as error:
            raise UnavailableError(
                f"The Kubernetes API server failed ({error}). Check that this pod may reach it.",
                "kubernetes_unavailable",
            ) from None
