"""What a flow run works with. It travels beside the flow's parameters, never in them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from google.protobuf.message import Message

from histoaudit.core.client import Client
from histoaudit.core.progress import Monitor
from histoaudit.core.store import Store
from histoaudit.flows.journal import Journal


@dataclass(frozen=True)
class Session:
    store: Store
    client: Client
    monitor: Monitor = field(default_factory=Monitor)
    journal: Journal = field(default_factory=Journal)
    parallel_calls: int = 4  # under way for each replica
    under_audit: bool = False  # its models are a study's, not registered ones
    on_output: Callable[[Message, str], None] = lambda request, manifest: None

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)


_active: ContextVar[Session] = ContextVar("session")


def current_session() -> Session:
    return _active.get()
