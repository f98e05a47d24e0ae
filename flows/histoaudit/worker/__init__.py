"""Runs the gateway's operations as Prefect flow runs."""

import histoaudit.flows  # noqa: F401  (turns Prefect's telemetry off)
