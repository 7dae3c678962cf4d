"""Packs what a worker needs: the caller's state, a function with its signatures, and the right devices."""

import dataclasses
import logging
import pickle
import sys
from collections.abc import Sequence
from typing import Any

import jax

from .._digest import digest
from .._errors import summary
from .._files import import_path, working_folder
from .._fingerprint import addresses, packages, wrappers
from .._fingerprint.snapshot import Observer, Snapshot
from .._fingerprint.target import target
from .._guards import outside
from .._jax import devices, objects
from .._jax.context import Context
from .._process import raw_environment
from .._reasons import Code, Fallback
from .._shipping import pickler
from .._steps.values import Keyed, Request
from .._unmocked import os
from . import startups
from .messages import CallerState, Parcel, Startup, Task


def _log_levels() -> dict[str, tuple[int, bool]]:
    loggers = [logging.root, *logging.root.manager.loggerDict.copy().values()]
    levels = {each.name: (each.level, each.disabled) for each in loggers if isinstance(each, logging.Logger)}
    return {name: level for name, level in levels.items() if any(level)} | {"": (logging.root.manager.disable, False)}


def _circumstances(context: Context) -> tuple[Any, ...]:
    """All that a `CallerState` is made from, in a form that is quick to get."""
    return (
        dict(raw_environment()),
        working_folder(),
        sys.path[:],
        sys.argv[:],
        len(sys.modules),
        sys.getrecursionlimit(),
        _log_levels(),
        context,
    )


class TaskBuilder:
    """For the jobs of one request. With `keep`, what it packs stays true if the user's arrays change later.

    It shares the caller's state with an `earlier` builder if that has not changed, so a worker need not enter it again.
    """

    def __init__(self, observer: Observer, background: bool, keep: bool, earlier: "TaskBuilder | None" = None) -> None:
        self._observer, self._background = observer, background
        self._copies: dict[tuple[int, int], Any] | None = {} if keep else None
        self._startups: dict[frozenset[Any], Startup] = {}
        self._known_demands: dict[tuple[frozenset[str], tuple[int, ...]], tuple[dict[str, str], str]] = {}
        self._circumstances: tuple[Any, ...] = _circumstances(observer.context)
        if earlier and earlier._circumstances == self._circumstances:
            self._caller: CallerState = earlier._caller
            self._startups, self._known_demands = earlier._startups, earlier._known_demands
            return
        try:
            packed_context = pickler.dumps(observer.context)
        except Exception as error:
            raise Fallback(Code.NOT_PICKLED, "the caller's context", summary(error)) from error
        self._caller = CallerState(
            environment=dict(os.environ),
            folder=working_folder(),
            path=import_path(),
            argv=list(sys.argv),
            recursion_limit=sys.getrecursionlimit(),
            log_levels=_log_levels(),
            users_modules=packages.users_modules(),
            context=packed_context,
            target=target(),
            devices=jax.local_device_count(),
            hash_seed=outside.observe("hash seed"),
        )

    def parcel(self, jobs: Sequence[tuple[Request, Any]]) -> Parcel:
        """For the requests of one function, each with its `Keyed`."""
        for _, keyed in jobs:
            addresses.require_none(keyed.snapshot.fingerprint)
        aside = pickler.SetAside(self._copies)
        bindings = self._observer.graph.bindings
        jitted, narrowed = jobs[0][0].jitted, pickler.narrowing([keyed.snapshot.fingerprint for _, keyed in jobs])
        contents = wrappers.owner_of(jitted), jitted, [(r.signature, keyed.snapshot.library_state) for r, keyed in jobs]
        try:
            data = pickler.dumps(
                contents, bindings, buffers=aside, narrowed=narrowed, packed=self._observer.graph.tables
            )
        except Exception as error:
            raise Fallback(Code.NOT_PICKLED, "it", summary(error)) from error
        modules = frozenset().union(*(keyed.snapshot.fingerprint.modules for _, keyed in jobs))
        buffers = list(map(pickle.PickleBuffer, aside.buffers))
        return Parcel(data, buffers, tuple(sorted(filter(sys.modules.get, modules))), frozenset(bindings.absent))

    def task(
        self, request: Request, keyed: Keyed, parcel: Parcel, index: int, cache: str | None, only_counts: bool
    ) -> Task:
        """The task for one of a parcel's requests."""
        startup = self._startup(keyed.snapshot)
        may_be_interpreted = self._background and request.policy.interpret == "all"
        startup = startup._replace(is_muted=True) if may_be_interpreted else startup
        used, kind = self._demands(keyed.snapshot.fingerprint.modules, startup)
        timeout, fingerprint = request.policy.timeout and float(request.policy.timeout), keyed.snapshot.digest
        task = Task(request.label, startup, self._caller, cache, parcel, index, fingerprint, timeout, used, kind)
        others, is_verified = startups.alternatives(startup, jax.local_devices()), request.policy.retrace == "verify"
        return dataclasses.replace(task, only_counts=only_counts, is_traced_twice=is_verified, alternatives=others)

    def let_go(self) -> None:
        """Drop the user's objects. It can still be another's `earlier`."""
        del self._observer, self._copies

    def _demands(self, modules: frozenset[str], startup: Startup) -> tuple[dict[str, str], str]:
        gpus = startup.gpus
        if (modules, gpus) not in self._known_demands:
            tops = sorted(set(map(packages.root, modules)) - sys.stdlib_module_names)
            used = {top: packages.describe(top) for top in tops}
            self._known_demands[modules, gpus] = used, digest(repr((used, startup, self._caller.target)))
        return self._known_demands[modules, gpus]

    def _startup(self, snapshot: Snapshot) -> Startup:
        everything = jax.local_devices()
        used = self._gpus(snapshot, everything) if everything[0].platform == "gpu" else frozenset()
        if used not in self._startups:
            self._startups[used] = startups.with_devices(used, everything, self._background)
        return self._startups[used]

    def _gpus(self, snapshot: Snapshot, everything: Sequence[Any]) -> frozenset[Any]:
        if any(map(self._observer.graph.has_met, devices.listings())):
            return frozenset(everything)
        found = {*filter(objects.is_device, snapshot.fingerprint.objects), *self._observer.context.devices()}
        return frozenset(found.intersection(everything) or everything[:1])


def of_program(name: str, packed: bytes) -> Task:
    """For a program that has been lowered. Its worker imports nothing of the user's, and needs no key."""
    startup = startups.with_devices((), jax.local_devices(), background=True)
    caller = CallerState(dict(os.environ), "", [], [], 0, {}, frozenset(), b"", target(), jax.local_device_count())
    parcel = Parcel(packed, [], (), frozenset())
    return Task(name, startup, caller, None, parcel, 0, "", None, {}, "", is_lowered=True)


def lowering_only(task: Task, is_silent: bool = False) -> Task:
    """The same job, for a worker that opens no device and answers with a certificate."""
    startup = startups.without_devices(task.startup.background)._replace(is_silent=is_silent)
    return dataclasses.replace(task, startup=startup, alternatives=(), is_traced_twice=not is_silent)
