"""`Function`: a jitted function whose executables come from the farm."""

import contextlib
import functools
import os
import sys
import threading
import types
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

import jax

from .. import _process
from .._cache import verdicts
from .._coordinator.batch import Batch
from .._coordinator.job import Job, Report
from .._coordinator.scheduler import Urgency
from .._errors import CompileError, Detour
from .._jax import context, dispatch, objects
from .._jax.executable import Executable
from .._jax.signature import Signature
from . import filters, surprises
from .origin import Origin
from .spec import Spec

_P = ParamSpec("_P")
_Q = ParamSpec("_Q")
_R = TypeVar("_R", covariant=True)

__tracebackhide__ = True  # For pytest.
_Index = tuple[Signature, context.CallContext]


class Function(Generic[_P, _R]):
    """Called like the jitted function. Get one from `compile_all`, `jit` or `load`."""

    __module__ = "compilefarm"

    if TYPE_CHECKING:
        __name__: str
        __qualname__: str
        __wrapped__: Any

        def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R: ...

    else:
        # Holding the dispatcher in this slot takes a call straight to C++, with no frame of ours between.
        __slots__ = ("__call__", "__dict__", "__weakref__")

        # The user's own attributes live on the jit object, which is what a trace of a caller sees.
        def __getattr__(self, name):
            if name.startswith("_"):
                raise AttributeError(name)
            return getattr(self._plain, name)

        def __setattr__(self, name, value):
            if name.startswith("_"):
                object.__setattr__(self, name, value)
            else:
                setattr(self._plain, name, value)

    _plain: Any  # What this stands in for.
    _jitted: Any  # The jit object inside it, which is nearly always the same thing.
    _key: Hashable
    _name: str
    _origin: Origin
    _is_precompiled: bool
    _has_missed: bool
    _postponed_request: Callable[[], None] | None = None  # Made at the first use, to see the state at that time.

    def __init__(self) -> None:
        raise TypeError("Function is not made directly. Use compilefarm.compile_all or compilefarm.jit.")

    @classmethod
    def _of(cls, plain: Any, key: Hashable, name: str, origin: Origin, is_precompiled: bool) -> "Function[..., Any]":
        self: Function[..., Any] = object.__new__(cls)
        self._plain, self._jitted, self._key, self._name = plain, filters.jit_inside(plain), key, name
        self._origin, self._is_precompiled, self._has_missed = origin, is_precompiled, False
        functools.update_wrapper(self, objects.function_of(plain), updated=())
        self._reset()
        _functions.add(self)
        return self

    def _reset(self) -> None:
        self._jobs: dict[Any, Job] = {}  # By index; a job without a signature is its own key.
        self._on_one_device: dict[_Index, Job] = {}
        self._batches: dict[Job, Batch] = {}
        self._turns: dict[_Index | None, threading.RLock] = {}
        dispatcher = dispatch.dispatcher(self._jitted, self._choose)
        object.__setattr__(self, "__call__", filters.around(self._plain, dispatcher))

    def _expect(self, specs: Sequence[Spec]) -> list[Job]:
        """Make a job for each distinct signature."""
        verdicts.settle(self._origin.cache)
        for given in specs:
            spec = filters.inner_spec(self._plain, given)
            job = Job(self._name, self._jitted, None, len(self._jobs), example=spec, title=given._title)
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

    def _add(self, job: Job, call_context: context.CallContext) -> None:
        signature = job.signature
        assert signature
        job = self._jobs.setdefault((signature, call_context), job)
        if any(leaf.sharding is not None for leaf in signature.leaves):
            self._on_one_device.setdefault((signature.loosened(), call_context), job)

    def _begin(self) -> None:
        if self._postponed_request:
            with self._turns.setdefault(None, threading.RLock()):
                request: Callable[[], None] | None = self._postponed_request  # Another thread may have made it.
                if request is not None:
                    request()
                    self._postponed_request = None

    def _all_jobs(self) -> list[Job]:
        self._begin()
        return list(self._jobs.values())

    def _choose(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Executable, list[Any]] | None:
        _process.refuse_if_forked(self._name)
        verdicts.settle(self._origin.cache)
        if context.why_only_jit():
            return None
        self._begin()
        try:
            signature, arrays = Signature.of(self._jitted, args, kwargs)
        except Detour:
            return None
        index = signature, context.call_context()
        job = self._jobs.get(index) or self._equivalent(*index)
        if job is None:
            # Threads that meet one new signature compile it once. Those with different ones do not wait for each other.
            with self._turns.setdefault(index, threading.RLock()):
                job = self._jobs.get(index) or self._compile_now(index)
        self._wait_for([job])
        if job.error is not None:
            raise CompileError({self._key: job.error})
        return (job.executable, arrays) if job.executable else None

    def _equivalent(self, signature: Signature, call_context: context.CallContext) -> Job | None:
        """A job that differs only in which of the arguments say what device they are all to be on."""
        job = self._on_one_device.get((signature.loosened(), call_context)) if self._on_one_device else None
        if job and job.signature and self._wait_for([job]) and (executable := job.executable):
            return job if executable.is_pinned_by(signature) == executable.is_pinned_by(job.signature) else None
        return None

    def _compile_now(self, index: _Index) -> Job:
        """As with jit, the function's error is raised as it is, and the next call tries again."""
        known = [other for other in list(self._jobs) if isinstance(other, tuple)]
        difference = functools.partial(surprises.difference, self._jitted, *index, known)
        forbid = surprises.prohibition(lambda _: difference())
        if self._is_precompiled and known and not self._has_missed and not forbid:
            self._has_missed = True
            message = f"{self._name} was not built for this call, and is compiled for it now: {difference()}."
            warnings.warn(f"{message} Add the call to its specs. This is said once.", stacklevel=_callers_level())
        job = Job(self._name, self._jitted, index[0], len(self._jobs))
        batch = self._origin.batch([job], forbid=forbid)
        batch.run(meanwhile=lambda: self._learn(job, batch))
        if job.error is not None:
            raise CompileError({self._key: job.error}) if forbid or job.is_workers_fault else job.error
        self._add(job, index[1])
        return job

    def _learn(self, job: Job, batch: Batch) -> None:
        """Remember a signature that no spec announced. At the first miss, start on those of earlier runs too."""
        if self._is_precompiled or self._origin.retrace != "auto" or not batch.store.root or not job.signature:
            return
        from .._coordinator import guesses

        with contextlib.suppress(Exception):  # A guess is never worth an error.
            if batch.has_errands and not self._has_missed:
                self._has_missed = True
                known = {job.signature, *(other.signature for other in list(self._jobs.values()))}
                others = [other for other in guesses.recall(batch.store, self._jitted) if other not in known]
                jobs = [Job(self._name, self._jitted, other, n) for n, other in enumerate(others, job.number + 1)]
                self._origin.batch(jobs, background=True, urgency=Urgency.GUESS, loads=False).start()
            guesses.note(batch.store, self._jitted, job.signature)

    def _wait_for(self, jobs: Sequence[Job], block: bool = True) -> bool:
        waiting = [job for job in jobs if job in self._batches]
        if waiting and (batch := self._batches.get(waiting[0])) and not batch.wait(waiting, block):
            return False
        for job in waiting:
            self._batches.pop(job, None)
        return True

    def _failures(self) -> dict[Hashable, BaseException]:
        self._wait_for(self._all_jobs())
        errors = [job.error for job in self._all_jobs() if job.error is not None]
        return {self._key: errors[0]} if errors else {}

    def _finished_jobs(self) -> dict[_Index, Job]:
        self._failures()
        return {index: job for index, job in self._jobs.copy().items() if job.executable}

    @property
    def ready(self) -> bool:
        """Whether every job has ended, so that neither a call nor `wait` would wait."""
        _process.refuse_if_forked(self._name)
        return self._wait_for(self._all_jobs(), block=False)

    def wait(self) -> Self:
        """Wait for every job of this function. Raises `CompileError` if one failed."""
        _process.refuse_if_forked(self._name)
        if failures := self._failures():
            raise CompileError(failures)
        return self

    @property
    def reports(self) -> list[Report]:
        """One for each job, in the order they were asked for."""
        return [Report(job) for job in self._all_jobs()]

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

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Function[Concatenate[Any, _Q], _R]", instance: object, owner: type | None = None
    ) -> "Function[_Q, _R]": ...
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        from . import pickling

        return pickling.reduce(self)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<compilefarm.Function {self._name}>"


def _callers_level() -> int:
    """The `stacklevel` of the first frame outside this package."""
    package, level, frame = os.path.dirname(os.path.dirname(__file__)) + os.sep, 1, sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(package):
        level, frame = level + 1, frame.f_back
    return level


_functions: "weakref.WeakSet[Function[..., Any]]" = weakref.WeakSet()


def _disarm() -> None:
    """The C++ dispatcher would run a known signature without asking us, and could deadlock."""
    for function in list(_functions):
        object.__setattr__(
            function, "__call__", lambda *_, _name=function._name, **__: _process.refuse_if_forked(_name)
        )


_process.when_forked(_disarm)
