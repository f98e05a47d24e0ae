"""When each process is killed.

A moment is a place in the study, not a time, so that a seed means about the same on a slow machine and a fast one.
"""

import math
import random
import time
from dataclasses import dataclass, field

from benchmarks.chaos.cluster import WORKER_LOST_S, Cluster, Process
from histoaudit.core.settings import SERVICES

BOTH_REPLICAS_SHARE = 0.2
STORE_AWAY_S = (1, WORKER_LOST_S + 5)  # at times so long that a worker at work could pass for lost
LATEST_SHARE_OF_A_CALL = 0.6


@dataclass
class Fault:
    """Strikes `delay_s` into the first call that `service` is seen to run after it has finished `after_calls`."""

    victim: str
    service: str
    after_calls: int
    of_calls: int
    delay_s: float
    both_replicas: bool
    away_s: float
    told: str = ""
    hit_work: bool = False
    _due_at: float = math.inf
    _dead: list[Process] = field(default_factory=list)
    _back_at: float = math.inf

    @property
    def is_over(self) -> bool:
        return bool(self.told) and not self._dead

    def advance(self, cluster: Cluster, study_is_over: bool) -> None:
        if not self.told:
            self._strike_if_due(cluster, study_is_over)
        if time.monotonic() >= self._back_at:
            while self._dead:
                self._dead.pop().start()

    def _strike_if_due(self, cluster: Cluster, study_is_over: bool) -> None:
        done, replicas = len(cluster.finished_calls(self.service)), cluster.processes[self.service]
        is_late = study_is_over or done >= self.of_calls
        if not is_late and (done < self.after_calls or time.monotonic() < self._due_at < math.inf):
            return
        at_work = {each: calls for each in replicas if each.has_used_cpu() and (calls := each.running_calls())}
        if at_work and self._due_at == math.inf:
            self._due_at = time.monotonic() + self.delay_s
        elif at_work or is_late:
            self._strike(cluster, at_work, study_is_over)

    def _strike(self, cluster: Cluster, at_work: dict[Process, int], study_is_over: bool) -> None:
        group = cluster.processes[self.victim]
        if self.victim == self.service:
            self._dead = list(group) if self.both_replicas else [next(iter(at_work), group[0])]
            calls = sum(at_work.get(each, 0) for each in self._dead)
            self.hit_work, doing = bool(calls), f"running {calls}" if calls else "idle"
        else:
            self._dead = [max(group, key=_last_took_a_run)]
            self.hit_work = not study_is_over
            doing = "too late" if study_is_over else f"{'during' if at_work else 'after'} {self.service}"
        for process in self._dead:
            process.kill()
        self._back_at = time.monotonic() + self.away_s
        away = f", away {self.away_s:.0f} s" if self.away_s else ""
        self.told = f"{' and '.join(each.name for each in self._dead)} ({doing}{away})"


def draw_faults(rng: random.Random, call_seconds: dict[str, list[float]]) -> list[Fault]:
    """One for each service, the worker and the store. `call_seconds` are those of an undisturbed run."""
    faults = []
    for victim in (*SERVICES, "worker", "store"):
        service = victim if victim in SERVICES else rng.choice(SERVICES)
        seconds = call_seconds[service]
        delay_s = rng.uniform(0, LATEST_SHARE_OF_A_CALL) * min(seconds)
        both, store_away_s = rng.random() < BOTH_REPLICAS_SHARE, rng.uniform(*STORE_AWAY_S)
        away_s = store_away_s if victim == "store" else 0
        faults.append(Fault(victim, service, rng.randrange(len(seconds)), len(seconds), delay_s, both, away_s))
    return faults


def _last_took_a_run(process: Process) -> str:
    return max((event["time"] for event in process.events() if event["event"] == "operation_taken"), default="")
