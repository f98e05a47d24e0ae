"""Gathers this folder's tests, so that one process and one server run them all.

The order matters: later tests read what the earlier ones left in the server's logs and records.
"""

# ruff: noqa: F403, I001
from tests.gateway.one_machine.scoring import *
from tests.gateway.one_machine.tenants import *
from tests.gateway.one_machine.studies import *
from tests.gateway.one_machine.operations import *
from tests.gateway.one_machine.privacy import *
from tests.gateway.one_machine.restarts import *
