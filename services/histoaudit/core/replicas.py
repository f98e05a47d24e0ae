"""The servers behind one address setting, and how many of our calls each has.

gRPC's own round robin knows nothing of load, and looks a name up again only when a connection breaks, so it would
queue a fold behind another and never find a replica that autoscaling has added.
"""

import math
import random
import socket
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import grpc

from histoaudit.core.addresses import host_and_port, is_name, split_addresses

LOOK_UP_EVERY_S = 5.0


@dataclass(eq=False)
class Replica:
    address: str
    channel: grpc.Channel
    calls: int = 0


class Replicas:
    def __init__(self, listed: str, connect: Callable[[str, str], grpc.Channel]) -> None:
        """`connect` takes a replica's address, and the one as listed, which its certificate must match."""
        self.listed, self._connect = listed, connect
        self._targets = {name: [] if is_name(name) else [name] for name in split_addresses(listed)}
        self.is_one_server = list(self._targets.values()) == [[listed]]
        self._lock, self._looked_up_at, self._closed = threading.Lock(), -math.inf, False
        self._known: dict[str, Replica] = {}
        self._gone: list[Replica] = []  # no longer named, but still at work for us

    def __len__(self) -> int:
        self._look_up()
        return len(self._known)

    def each(self, only_unused: bool = False) -> Generator[Replica]:
        """Each replica once, always the one with the fewest of our calls. It counts one more until the next step."""
        self._look_up()
        tried: set[Replica] = set()
        while True:
            with self._least_used(tried, only_unused) as replica:
                if replica is None:
                    return
                tried.add(replica)
                yield replica

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for replica in (*self._known.values(), *self._gone):
                replica.channel.close()
            self._known, self._gone = {}, []

    @contextmanager
    def _least_used(self, tried: set[Replica], only_unused: bool) -> Iterator[Replica | None]:
        with self._lock:
            left = [each for each in self._known.values() if each not in tried and not (only_unused and each.calls)]
            # Ties fall at random, or every caller would ask the same replica first.
            if replica := min(left, key=lambda each: (each.calls, random.random()), default=None):
                replica.calls += 1
        try:
            yield replica
        finally:
            with self._lock:
                if replica:
                    replica.calls -= 1

    def _look_up(self) -> None:
        if self._known and time.monotonic() - self._looked_up_at < LOOK_UP_EVERY_S:
            return
        self._looked_up_at = time.monotonic()
        # A name that does not resolve keeps its replicas: it may be only the name server that is away.
        found = {name: targets for name in self._targets if is_name(name) and (targets := _resolved(name))}
        with self._lock:
            if self._closed:
                return
            self._targets = self._targets | found
            known = {
                target: self._known.get(target) or Replica(target, self._connect(target, name))
                for name, targets in self._targets.items()
                for target in targets
            }
            gone = [each for each in (*self._known.values(), *self._gone) if each is not known.get(each.address)]
            self._known, self._gone = known, [each for each in gone if each.calls]
            for replica in gone:
                if not replica.calls:
                    replica.channel.close()


def _resolved(name: str) -> list[str]:
    host, port = host_and_port(name)
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except OSError, UnicodeError:
        return []
    return [f"[{ip}]:{port}" if family == socket.AF_INET6 else f"{ip}:{port}" for family, *_, (ip, *_) in found]
