"""`Function`: a jitted function whose executables come from the farm."""

import functools
import threading
import types
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Self, TypeVar

import jax

from .. import _process
from .._cache.store import CacheOption, Store, resolve_folder
from .._coordinator import coordinator
from .._coordinator.batch import Batch, Options
from .._coordinator.coordinator import Coordinator
from .._coordinator.job import Job, Report
from .._errors import CompileError, Detour
from .._jax import context, dispatch, objects
from .._jax.executable import Executable
from .._jax.signature import Signature
from .._workers import resources
from . import filters
from .spec import Spec

_P = ParamSpec("_P")
_R = TypeVar("_R", covariant=True)


def check_choice(option: str, value: Any, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{option}: {value!r} is not a choice. Give one of {', '.join(map(repr, choices))}.")


@dataclass(frozen=True)
class Origin:
    """How a function was asked for. A signature that it meets later is compiled the same way."""

    cache: CacheOption
    retrace: str
    salt: str | None
    timeout: float | None = None
    farm: Coordinator | None = None

    def __post_init__(self) -> None:
        check_choice("retrace", self.retrace, ("auto", "always", "verify"))
        if self.salt is not None and not isinstance(self.salt, str):
            raise TypeError(f"salt: {self.salt!r} is not a string. Give str(value), or None.")

    def options(self, background: bool = False) -> Options:
        return Options(self.timeout, self.retrace, self.salt, background)

    def coordinator(self) -> Coordinator:
        if self.farm and self.farm.is_usable and self.farm.lingers:
            return self.farm
        return coordinator.shared(self.farm.workers if self.farm else resources.requested_workers(None))


class Function(Generic[_P, _R]):
    """Called like the jitted function. Get one from `compile_all`."""

    __module__ = "compilefarm"

    if TYPE_CHECKING:

        def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R: ...

    else:
        # Holding the dispatcher in this slot takes a call straight to C++, with no frame of ours between.
        __slots__ = ("__call__", "__dict__", "__weakref__")

    _plain: Any  # What this stands in for.
    _jitted: Any  # The jit object inside it, which is nearly always the same thing.
    _key: Hashable
    _name: str
    _origin: Origin
    _lock: threading.RLock

    def __init__(self) -> None:
        raise TypeError("Function is not made directly. Use compilefarm.compile_all.")

    @classmethod
    def _for(
        cls, function: Any, key: Hashable, name: str, origin: Origin, jits: dict[int, Any]
    ) -> "Function[..., Any]":
        """`jits` lets requests for one function share a jit object, and with it a trip to each worker."""
        if id(function) not in jits:
            plain = function._plain if isinstance(function, Function) else function
            jits[id(function)] = plain if objects.is_jit(filters.jit_inside(plain)) else jax.jit(plain)
        self: Function[..., Any] = object.__new__(cls)
        self._plain, self._key, self._name, self._origin = jits[id(function)], key, name, origin
        self._jitted = filters.jit_inside(self._plain)
        functools.update_wrapper(self, objects.function_of(self._plain), updated=())
        self._lock = threading.RLock()
        self._reset()
        _functions.add(self)
        return self

    def _reset(self) -> None:
        self._jobs: dict[Hashable, Job] = {}
        self._on_one_device: dict[Hashable, Job] = {}
        self._batches: dict[Job, Batch] = {}
        object.__setattr__(
            self, "__call__", filters.around(self._plain, dispatch.dispatcher(self._jitted, self._choose))
        )

    def _expect(self, specs: Sequence[Spec]) -> list[Job]:
        """Make a job for each distinct signature."""
        for spec in (filters.inner_spec(self._plain, spec) for spec in specs):
            job = Job(self._name, self._jitted, None, len(self._jobs), example=spec)
            try:
                if reason := context.why_only_jit():
                    raise Detour(reason)
                signature = Signature.of(self._jitted, spec.args, spec.kwargs)[0]
                job.signature = signature if spec.device is None else signature.on(spec.device)
                self._add(job, context.call_context())
            except Detour as detour:
                job.reason = str(detour)
                self._jobs[job] = job
        return list(self._jobs.values())

    def _await_from(self, batch: Batch) -> None:
        self._batches = dict.fromkeys(self._jobs.values(), batch)

    def _choose(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Executable, list[Any]] | None:
        _process.refuse_if_forked(self._name)
        if context.why_only_jit():
            return None
        try:
            signature, arrays = Signature.of(self._jitted, args, kwargs)
        except Detour:
            return None
        index = signature, context.call_context()
        job = self._jobs.get(index) or self._equivalent(*index) or self._compile_now(index, signature)
        self._wait_for([job])
        if job.error is not None:
            raise CompileError({self._key: job.error})
        return (job.executable, arrays) if job.executable else None

    def _equivalent(self, signature: Signature, call_context: Hashable) -> Job | None:
        """A job that differs only in which of the arguments say what device they are all to be on."""
        job = self._on_one_device.get((signature.loosened(), call_context))
        if job and job.signature and self._wait_for([job]) and (executable := job.executable):
            return job if executable.is_pinned_by(signature) == executable.is_pinned_by(job.signature) else None
        return None

    def _add(self, job: Job, call_context: Hashable) -> None:
        assert job.signature
        job = self._jobs.setdefault((job.signature, call_context), job)
        if job.signature and any(leaf.sharding is not None for leaf in job.signature.leaves):
            self._on_one_device.setdefault((job.signature.loosened(), call_context), job)

    def _compile_now(self, index: tuple[Signature, Hashable], signature: Signature) -> Job:
        """As with jit, an error is raised as it is, and the next call tries again."""
        with self._lock:
            if index in self._jobs:
                return self._jobs[index]
            job = Job(self._name, self._jitted, signature, len(self._jobs))
            origin = self._origin
            batch = Batch([job], Store(resolve_folder(origin.cache)), origin.coordinator(), origin.options())
            try:
                batch.start()
                batch.wait([job])
            except BaseException:
                batch.cancel()
                raise
            if job.error is not None:
                raise job.error
            self._add(job, index[1])
            return job

    def _wait_for(self, jobs: Sequence[Job], block: bool = True) -> bool:
        waiting = [job for job in jobs if job in self._batches]
        if waiting and (batch := self._batches.get(waiting[0])) and not batch.wait(waiting, block):
            return False
        for job in waiting:
            self._batches.pop(job, None)
        return True

    def _failures(self) -> dict[Hashable, BaseException]:
        self._wait_for(list(self._jobs.values()))
        errors = [job.error for job in self._jobs.values() if job.error is not None]
        return {self._key: errors[0]} if errors else {}

    @property
    def ready(self) -> bool:
        """Whether every job has ended, so that neither a call nor `wait` would wait."""
        return self._wait_for(list(self._jobs.values()), block=False)

    def wait(self) -> Self:
        """Wait for every job of this function. Raises `CompileError` if one failed."""
        _process.refuse_if_forked(self._name)
        if failures := self._failures():
            raise CompileError(failures)
        return self

    @property
    def reports(self) -> list[Report]:
        """One for each job, in the order they were asked for."""
        return [Report(job) for job in list(self._jobs.values())]

    def lower(self, *args: _P.args, **kwargs: _P.kwargs) -> jax.stages.Lowered:
        lowered: jax.stages.Lowered = self._plain.lower(*args, **kwargs)
        return lowered

    def trace(self, *args: _P.args, **kwargs: _P.kwargs) -> jax.stages.Traced:
        traced: jax.stages.Traced = self._plain.trace(*args, **kwargs)
        return traced

    def eval_shape(self, *args: _P.args, **kwargs: _P.kwargs) -> Any:
        return self._plain.eval_shape(*args, **kwargs)

    def clear_cache(self) -> None:
        """Forget the executables held in memory. The next call looks at the function afresh."""
        self._jitted.clear_cache()
        self._reset()

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<compilefarm.Function {self._name}>"


_functions: "weakref.WeakSet[Function[..., Any]]" = weakref.WeakSet()


def _disarm() -> None:
    """The C++ dispatcher would run a known signature without asking us, and could deadlock."""
    for function in list(_functions):
        object.__setattr__(
            function, "__call__", lambda *_, _name=function._name, **__: _process.refuse_if_forked(_name)
        )


_process.when_forked(_disarm)
