"""`Function`: a jitted function whose executables come from workers or the cache."""

import functools
import sys
import threading
import types
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

import jax

from .. import _process
from .._driver.batch import Batch, Purpose
from .._driver.job import Job, Report
from .._errors import CompileError, ignoring_errors
from .._executors import resources
from .._executors.pool import WorkerPool, shared
from .._executors.scheduler import Urgency
from .._files import OUR_FOLDER
from .._fingerprint import wrappers
from .._fingerprint.recipes import type_name
from .._jax import calling, capabilities, objects
from .._jax.context import CallContext, Context, call_context, is_outermost, why_only_jit
from .._jax.signature import Signature
from .._reasons import Fallback
from .._settings import settings
from .._signals import letting_signals_through
from .._steps.values import Policy, Request
from .._storage import verdicts
from . import surprises
from .inner_spec import inner_spec
from .spec import Spec

_P = ParamSpec("_P")
_Q = ParamSpec("_Q")
_R = TypeVar("_R", covariant=True)

__tracebackhide__ = True  # For pytest.
_Index = tuple[Signature, CallContext]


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
            return getattr(self._original, name)

        def __setattr__(self, name, value):
            if name.startswith("_"):
                object.__setattr__(self, name, value)
            else:
                setattr(self._original, name, value)

    _original: Any  # What this stands in for.
    _jitted: Any  # The jit object inside it, which is nearly always the same thing.
    _key: Hashable
    _name: str
    _policy: Policy
    _pool: WorkerPool | None  # That of the farm that it came from.
    _is_precompiled: bool
    _has_missed: bool
    _postponed_request: Callable[[], None] | None = None  # Made at the first use, to see the state at that time.

    def __init__(self) -> None:
        raise TypeError("Function is not made directly. Use compilefarm.compile_all or compilefarm.jit.")

    @classmethod
    def _of(
        cls,
        original: Any,
        key: Hashable,
        name: str,
        policy: Policy,
        is_precompiled: bool,
        pool: WorkerPool | None = None,
    ) -> "Function[..., Any]":
        self: Function[..., Any] = object.__new__(cls)
        self._original, self._jitted, self._key, self._name = original, wrappers.jit_inside(original), key, name
        self._policy, self._pool, self._is_precompiled, self._has_missed = policy, pool, is_precompiled, False
        functools.update_wrapper(self, objects.function_of(original if self._has_source else self._jitted), updated=())
        self._reset()
        _functions.add(self)
        return self

    def _reset(self) -> None:
        self._jobs: dict[Any, Job] = {}  # By index; a job without a signature is its own key.
        self._on_one_device: dict[_Index, Job] = {}
        self._twins: set[Job] = set()  # Each has the function key of another, and no report of its own.
        self._batches: dict[Job, Batch] = {}
        self._interpreted: dict[_Index, Context] = {}  # These are left to JAX's own trace, and have no job.
        self._turns: dict[_Index | None, threading.RLock] = {}
        self._dispatch = calling.dispatcher(self._jitted, self._choose)
        object.__setattr__(self, "__call__", wrappers.around(self._original, self._dispatch))

    @property
    def _has_source(self) -> bool:
        return type_name(type(objects.function_of(self._jitted))) != "compilefarm._api.exported.Exported"

    def _job(self, signature: Signature | None, context: Context, number: int | None = None, **more: Any) -> Job:
        number = len(self._jobs) if number is None else number
        label = more.pop("label", "") or (f"{self._name}[{number}]" if number else self._name)
        return Job.of(Request(label, self._jitted, signature, context, self._policy.in_force(), **more))

    def _expect(self, specs: Sequence[Spec], context: Context) -> list[Job]:
        """Make a job for each distinct signature."""
        for given in specs:
            spec = inner_spec(self._original, given)
            try:
                if reason := why_only_jit():
                    raise Fallback(*reason)
                signature = Signature.of(self._jitted, spec.args, spec.kwargs)[0]
                for leaf in [leaf for leaf in signature.leaves if any(map(jax.export.is_symbolic_dim, leaf.shape))]:
                    raise ValueError(
                        f"{self._name}: its spec has the symbolic shape {leaf.shape}, and XLA compiles only for fixed "
                        "sizes. Give a list of specs, one for each size."
                    )
                signature = signature if spec.device is None else signature.on(spec.device)
                self._add(self._job(signature, context, label=given._title, example=spec), call_context())
            except Fallback as fallback:
                job = self._job(None, context, label=given._title, example=spec, jit_only=fallback.reason)
                self._jobs[job] = job
        return list(self._jobs.values())

    def _batch(self, jobs: Sequence[Job], **purpose: Any) -> Batch:
        is_kept = self._pool and self._pool.is_usable and self._pool.lingers
        pool = self._pool if self._pool and is_kept else shared(resources.requested_workers(self._policy.workers))
        return Batch(jobs, pool, Purpose(**purpose))

    def _await_from(self, batch: Batch) -> None:
        self._batches = dict.fromkeys(self._jobs.values(), batch)

    def _add(self, job: Job, when: CallContext) -> None:
        signature = job.request.signature
        assert signature
        job = self._jobs.setdefault((signature, when), job)
        if any(leaf.sharding is not None for leaf in signature.leaves):
            self._on_one_device.setdefault((signature.loosened(), when), job)

    def _begin(self) -> None:
        if self._postponed_request:
            with self._turns.setdefault(None, threading.RLock()):
                request: Callable[[], None] | None = self._postponed_request  # Another thread may have made it.
                if request is not None:
                    request()
                    self._postponed_request = None

    def _all_jobs(self) -> list[Job]:
        self._begin()
        return [job for job in list(self._jobs.values()) if job not in self._twins]

    @letting_signals_through
    def _choose(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> calling.Choice:
        _process.refuse_if_forked(self._name)
        verdicts.settle(self._policy.cache)
        leave: Callable[..., Any] = self._jitted
        if why_only_jit():
            return leave if capabilities.why_not("signature") or is_outermost() else surprises.guarded(self._key, leave)
        self._begin()
        try:
            signature, arrays = Signature.of(self._jitted, args, kwargs)
        except Fallback:
            return leave
        index = signature, call_context()
        job = self._jobs.get(index) or self._equivalent(*index)
        if job is None and not self._has_source:
            fit = objects.function_of(self._jitted).fit(args, kwargs)
            if fit.args is not args:
                return lambda *_, **__: self._dispatch(*fit.args, **fit.kwargs)
            job = self._twin(index, fit.signature, fit.out_tree)
        if self._may_interpret() and (choice := self._without_waiting(index, job, args, kwargs, arrays)):
            return choice
        if job is None:
            # Threads that meet one new signature compile it once. Those with different ones do not wait for each other.
            with self._turns.setdefault(index, threading.RLock()):
                job = self._jobs.get(index) or self._compile_now(index)
        self._wait_for([job])
        if job.result.error is not None:
            raise CompileError({self._key: job.result.error})
        return (job.result.executable, arrays) if job.result.executable else leave

    def _may_interpret(self) -> bool:
        is_asked = (self._policy.interpret or settings().interpret) == "all"
        return is_asked and not (capabilities.why_not("interpreter") or surprises.prohibition())

    def _without_waiting(
        self, index: _Index, job: Job | None, args: Any, kwargs: Any, arrays: list[Any]
    ) -> Callable[..., Any] | None:
        from . import interpreted

        if job:
            batch = None if self._wait_for([job], block=False) else self._batches.get(job)
            return interpreted.meanwhile(job, batch, args, kwargs, arrays) if batch else None
        if index not in self._interpreted:
            if interpreted.is_cached(self._job(index[0], context := Context.current()).request):
                return None
            self._interpreted[index] = context
        return interpreted.as_plain_jit(self._jitted, self._policy.cache)

    def _compile_interpreted(self) -> None:
        """Give each signature that has been interpreted a job."""
        for index, context in list(self._interpreted.items()):
            with context.applied():
                self._compile_now(index)
            del self._interpreted[index]

    def _equivalent(self, signature: Signature, when: CallContext) -> Job | None:
        """A job that differs only in which of the arguments say what device they are all to be on."""
        job = self._on_one_device.get((signature.loosened(), when)) if self._on_one_device else None
        if job and job.request.signature and self._wait_for([job]) and (executable := job.result.executable):
            return job if executable.is_pinned_by(signature) == executable.is_pinned_by(job.request.signature) else None
        return None

    def _twin(self, index: _Index, saved: Signature, out_tree: Any) -> Job | None:
        """A bundled job, for a call that brings its own functions among its static data."""
        job = self._jobs.get((saved, index[1])) or self._equivalent(saved, index[1])
        if job and job.result.executable:
            result = job.result._replace(executable=job.result.executable.changed(out_tree=out_tree))
            job = Job(job.request._replace(signature=index[0]), result, "done")
            self._twins.add(job)
            self._add(job, index[1])
        return job

    def _compile_now(self, index: _Index) -> Job:
        """As with jit, the function's error is raised as it is, and the next call tries again."""
        known = [other for other in list(self._jobs) if isinstance(other, tuple)]
        difference = functools.partial(surprises.difference, self._jitted, *index, known)
        forbid = surprises.prohibition(lambda _: difference())
        job = self._job(index[0], Context.current())
        batch = self._batch([job], forbid=forbid)
        batch.run(meanwhile=lambda: self._learn(job.request, batch))
        if (error := job.result.error) is not None:
            raise CompileError({self._key: error}) if forbid or job.result.crashed_or_timed_out else error
        # Static data that is equal only to itself, such as an optimizer's closures, may be a twin of a spec's.
        keys = {other.result.function_key for other in list(self._jobs.values())} - {""}
        is_a_twin = job.result.route == "cached" and job.result.function_key in keys
        self._add(job, index[1])
        if is_a_twin:
            self._twins.add(job)
        elif self._is_precompiled and known and not self._has_missed and not forbid:
            self._has_missed = True
            message = f"{self._name} was not built for this call, and has been compiled for it: {difference()}."
            warnings.warn(f"{message} Add the call to its specs. This is said once.", stacklevel=_callers_level())
        return job

    def _learn(self, request: Request, batch: Batch) -> None:
        """Remember a signature that no spec announced. At the first miss, start on those of earlier runs too."""
        store = batch.store(request)
        if self._is_precompiled or request.policy.retrace != "auto" or not store.root or not request.signature:
            return
        from .._driver import guesses

        with ignoring_errors("guessing signatures"):  # A guess is never worth an error.
            if batch.went_to_workers and not self._has_missed:
                self._has_missed = True
                known = {request.signature, *(other.request.signature for other in list(self._jobs.values()))}
                others = [other for other in guesses.recall(store, self._jitted) if other not in known]
                jobs = [self._job(other, request.context, n) for n, other in enumerate(others, len(self._jobs) + 1)]
                self._batch(jobs, background=True, urgency=Urgency.GUESS, loads=False).start()
            guesses.note(store, self._jitted, request.signature)

    @letting_signals_through
    def _wait_for(self, jobs: Sequence[Job], block: bool = True) -> bool:
        waiting = [job for job in jobs if job in self._batches]
        if waiting and (batch := self._batches.get(waiting[0])) and not batch.wait(waiting, block):
            return False
        for job in waiting:
            self._batches.pop(job, None)
        return True

    def _failures(self) -> dict[Hashable, BaseException]:
        self._wait_for(self._all_jobs())
        errors = [job.result.error for job in self._all_jobs() if job.result.error is not None]
        return {self._key: errors[0]} if errors else {}

    def _finished_jobs(self) -> dict[_Index, Job]:
        self._failures()
        return {index: job for index, job in self._jobs.copy().items() if job.result.executable}

    @property
    def ready(self) -> bool:
        """Whether every job has ended, so that neither a call nor `wait` would wait."""
        _process.refuse_if_forked(self._name)
        return self._wait_for(self._all_jobs(), block=False)

    def wait(self) -> Self:
        """Wait for every job of this function. Raises `CompileError` if one failed."""
        _process.refuse_if_forked(self._name)
        self._compile_interpreted()
        if failures := self._failures():
            raise CompileError(failures)
        return self

    @property
    def reports(self) -> list[Report]:
        """One for each job, in the order they were asked for."""
        return [Report(job) for job in self._all_jobs()]

    def lower(self, *args: _P.args, **kwargs: _P.kwargs) -> jax.stages.Lowered:
        lowered: jax.stages.Lowered = self._original.lower(*args, **kwargs)
        return lowered

    def trace(self, *args: _P.args, **kwargs: _P.kwargs) -> jax.stages.Traced:
        traced: jax.stages.Traced = self._original.trace(*args, **kwargs)
        return traced

    def eval_shape(self, *args: _P.args, **kwargs: _P.kwargs) -> Any:
        return self._original.eval_shape(*args, **kwargs)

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


def settled_context(policy: Policy) -> Context:
    """The context for new requests, once it is known what this JAX can do."""
    verdicts.settle(policy.cache)
    return Context.current()


def _callers_level() -> int:
    """The `stacklevel` of the first frame outside this package."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(OUR_FOLDER):
        level, frame = level + 1, frame.f_back
    return level


_functions: "weakref.WeakSet[Function[..., Any]]" = weakref.WeakSet()


def _disarm() -> None:
    """The C++ dispatcher would run a known signature without asking us, and could deadlock."""
    for function in list(_functions):
        object.__setattr__(
            function, "__call__", lambda *_, _name=function._name, **__: _process.refuse_if_forked(_name)
        )


class _ClearedWithJax:
    """`jax.clear_caches()` calls this. A bundle's function has no source to look at again."""

    def cache_clear(self) -> None:
        for function in list(_functions):
            if function._has_source:
                function._reset()


_process.in_an_unsafe_fork(_disarm)
calling.clear_with_jax(_cleared_with_jax := _ClearedWithJax())
