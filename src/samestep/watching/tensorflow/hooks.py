"""Puts gauges on each replica's gradients as a step is traced, and has them judged between the script's calls."""

import atexit
import os
import sys
import threading
import time
import weakref
from collections import deque
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import tensorflow as tf

from samestep.engines.lifecycle import attach_engines
from samestep.engines.protocol import Engine, Listener
from samestep.probes import patch
from samestep.probes.patch import Original, Patch
from samestep.probes.sites import Sites
from samestep.probes.tensorflow import compat
from samestep.recording.events import Site
from samestep.watching.cadence import Cadence
from samestep.watching.guard import Guard
from samestep.watching.judge import STOPPED, Judge
from samestep.watching.measure import Measure, Table
from samestep.watching.messages import Answer, Part, Request, Status, StepFacts
from samestep.watching.settings import Settings
from samestep.watching.tensorflow import measuring
from samestep.watching.tensorflow.gauges import Gauge, Reading

MAX_RECENT = 64  # checked steps whose details the judge can still ask for


class GaugeKey(NamedTuple):
    part: Part
    rank: int
    names: tuple[str, ...]


class Hooks(Listener):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._sites = Sites(os.getcwd())
        self._names = measuring.Names()
        self._cadence = Cadence(settings.every)
        self._guarded = Guard(self._cadence, compat.stop_recording, lambda: self._tell([], leaving=True))
        self._gauges: dict[GaugeKey, Gauge] = {}
        self._training: weakref.WeakSet[Any] = weakref.WeakSet()  # the functions with gauges in them
        self._thread = threading.local()
        self._judge: Judge | None = None
        self._recent: deque[list[Measure]] = deque(maxlen=MAX_RECENT)
        self._site: Site | None = None  # of the call that trains
        self._backward_site: Site | None = None
        self._world_size = 1
        self._num_calls = 0
        self._last_step = 0
        self._answered = 0
        self._weights: list[Table] = []  # as the step to be checked found them
        self._strategy: Any = None  # of the run that is being traced
        self._engine: Engine | None = None
        self._scaler: Any = None
        self._gauged = False
        self._checked = True
        self._began = time.perf_counter()

    def install(self) -> None:
        engines = attach_engines("tensorflow", self, self._names.weights_of)
        patch.apply(
            [
                Patch(*compat.FUNCTION_CALL, self._call),
                Patch(*compat.STRATEGY_RUN, self._run),
                Patch(*compat.TAPE_GRADIENT, self._gradient),
                *(replace(entry, optional=True) for entry in engines),
                *(Patch(*where, self._scaling, optional=True) for where in compat.LOSS_SCALERS),
            ]
        )
        atexit.register(self._guarded, self._finish)

    def _scaling(self, original: Original, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self._scaler = optimizer

    def _run(self, original: Original, strategy: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Only steps inside a run are gauged. A function with a gauge in it could not be saved in a SavedModel."""
        outer, self._strategy = self._strategy, strategy
        try:
            return self._call(original, strategy, *args, **kwargs)
        finally:
            self._strategy = outer

    def _call(self, original: Original, called: Any, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(self._thread, "inside", False) or not tf.executing_eagerly() or compat.in_replica_thread():
            return original(called, *args, **kwargs)
        self._thread.inside = True
        self._gauged = False
        site = self._sites.here() if not self._gauges else None
        try:
            result = original(called, *args, **kwargs)
        finally:
            self._thread.inside = False
        if self._gauged and isinstance(called, compat.Function) and not tf.config.functions_run_eagerly():
            self._training.add(called)
        if self._gauged or called in self._training:
            self._site = self._site or site
            self._guarded(self._conclude)
        return result

    def _gradient(self, original: Original, tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(tape, target, sources, *args, **kwargs)
        if self._strategy and compat.replica() is not None and tf.compat.v1.executing_eagerly_outside_functions():
            self._guarded(self._gauge_own, target, sources, result)
        return result

    def _gauge_own(self, target: Any, sources: Any, gradients: Any) -> None:
        if compat.spans_machines(self._strategy):
            raise NotImplementedError("the replicas of other machines cannot be watched")
        self._world_size = max(self._world_size, self._strategy.num_replicas_in_sync)
        loss = tf.add_n([tf.cast(tf.reduce_sum(part), tf.float32) for part in tf.nest.flatten(target)])
        pairs = zip(map(compat.plain_variable, tf.nest.flatten(sources)), tf.nest.flatten(gradients))
        found = {self._names.train(v): (v, gradient) for v, gradient in pairs if v is not None and gradient is not None}
        if found:
            self._gauge("local", compat.replica() or 0, loss, found)
            self._backward_site = self._traced_line() or self._backward_site
            if not self._num_calls and not self._weights:
                with suppress(tf.errors.OpError):  # a variable made by this very trace has no value yet
                    self._weights = measuring.hash_copies(self._names.trained, self._world_size)

    def _traced_line(self) -> Site | None:
        lines = ((self._sites.user_file(file), line) for file, line in compat.source_lines())
        return next((Site(file, line) for file, line in lines if file), None)

    def gradients_ready(self, engine: Engine) -> None:
        self._guarded(self._gauge_reduced, engine)

    def _gauge_reduced(self, engine: Engine) -> None:
        self._engine = type(engine)(engine.optimizer, engine.naming)  # for its settings, without this update's tensors
        if not self._gauges or not self._strategy:
            return
        weights, gradients = engine.weights(), engine.gradients()
        for rank in range(self._strategy.num_replicas_in_sync):
            found = {name: (weights[name], copies[rank % len(copies)]) for name, copies in gradients.items()}
            if found:
                self._gauge("gradients", rank, 0.0, found)

    def _gauge(self, part: Part, rank: int, loss: Any, found: dict[str, tuple[Any, Any]]) -> None:
        """`found` has each weight's variable and gradient."""
        variables, gradients = zip(*found.values())
        key = GaugeKey(part, rank, tuple(found))
        if key not in self._gauges:
            copies = compat.copies_of(compat.plain_variable(variables[0]))
            self._gauges[key] = Gauge(list(found), copies[rank % len(copies)].device, self._scaler is not None)
        self._gauges[key].take(loss, list(gradients))
        self._gauged = True

    def _conclude(self) -> None:
        self._num_calls += 1
        seconds = time.perf_counter() - self._began
        if self._checked:
            self._check(seconds)
        self._checked = self._cadence.next_is_checked(self._num_calls, self._checked, seconds)
        self._weights = measuring.hash_copies(self._names.trained, self._world_size) if self._checked else []
        self._began = time.perf_counter()

    def _measures(self, step: int, seconds: float, readings: dict[Gauge, Reading]) -> list[Measure]:
        facts = StepFacts(
            self._world_size,
            seconds,
            busy_seconds=seconds,
            settings=self._engine.settings() if self._engine else (),
            site=self._site,
            backward_site=self._backward_site or self._site,
            libraries=("tensorflow", *compat.faults_of_keras(self._engine and self._engine.optimizer)),
        )
        scale = None if self._scaler is None else measuring.number(compat.loss_scale(self._scaler))
        measures = [Measure(step, True, loss_scale=scale, facts=facts) for _ in range(self._world_size)]
        grouped: dict[tuple[Part, int], list[tuple[Gauge, Reading]]] = {}
        for key, gauge in self._gauges.items():
            if gauge in readings:
                grouped.setdefault((key.part, key.rank), []).append((gauge, readings[gauge]))
        for (part, rank), own in grouped.items():
            measuring.fill(measures[rank], part, own)
        return measures

    def _step_of(self, gauge: Gauge, reading: Reading) -> int:
        return self._last_step + reading.count - gauge.num_read

    def _check(self, seconds: float) -> None:
        latest = {gauge: gauge.latest() for gauge in self._gauges.values()}
        moved = {gauge: reading for gauge, reading in latest.items() if reading.count > gauge.num_read}
        if not moved:
            return
        step = max(self._step_of(gauge, reading) for gauge, reading in moved.items())
        self._tell_earlier_nan(list(moved), step, seconds)
        measures = self._measures(step, seconds, moved)
        for measure, table in zip(measures, measuring.hash_copies(self._names.others(), self._world_size)):
            measure.tables["buffers"] = table
        for measure, table in zip(measures, self._weights):
            measure.tables["weights"] = table
        for gauge, reading in moved.items():
            gauge.num_read = reading.count
        self._last_step = step
        self._tell(measures)

    def _tell_earlier_nan(self, gauges: list[Gauge], step: int, seconds: float) -> None:
        """A NaN that began between two checks has reached every replica by now, so its own step is told too."""
        bad = {gauge: found for gauge in gauges if (found := gauge.first_bad()) and found.count > gauge.num_read}
        began = {gauge: self._step_of(gauge, reading) for gauge, reading in bad.items()}
        first = min(began.values(), default=step)
        if first < step:
            self._tell(self._measures(first, seconds, {gauge: bad[gauge] for gauge in bad if began[gauge] == first}))

    def _finish(self) -> None:
        if self._judge:
            self._weights = []
            self._check(time.perf_counter() - self._began)
            self._tell([], leaving=True)

    def _tell(self, measures: list[Measure], leaving: bool = False) -> None:
        if self._judge is None:
            machine = {"framework": f"tensorflow {tf.__version__}", "backend": "MirroredStrategy"}
            self._judge = Judge(self._settings, self._world_size, machine, ("hangs, slow replicas and reductions",))
        if measures:
            self._recent.append(measures)
        status = Status(leaving=leaving, broken=not self._guarded.working)
        for rank in range(self._world_size):
            summaries = (measures[rank].summary(),) if measures else ()
            self._judge.receive(rank, replace(status, summaries=summaries))
        orders = self._judge.decide()
        if orders.request and orders.request.number > self._answered:
            self._answered = orders.request.number
            for rank in range(self._world_size):
                self._judge.receive(rank, replace(status, answer=self._answer(orders.request, rank)))
            orders = self._judge.decide()
        if orders.stop and not leaving:
            sys.stdout.flush()
            os._exit(STOPPED)

    def _answer(self, request: Request, rank: int) -> Answer:
        asked = [measures[rank] for measures in self._recent if measures[0].step in request.steps]
        return Answer(request.number, tuple(measure.details() for measure in asked))
