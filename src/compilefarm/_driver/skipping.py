"""Gives every jit in the process a function key. A hit skips the trace. On a miss JAX serves the call itself."""

import contextlib
import functools
import itertools
import threading
import types
import weakref
from collections import defaultdict
from collections.abc import Callable
from concurrent import futures
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from .. import _libraries as libraries
from .. import _process
from .._errors import ignoring_errors, log_ignored
from .._fingerprint.snapshot import Observer
from .._guards import copies, writes
from .._guards.check import Checker
from .._guards.guard import Evidence, Guard
from .._jax import calling, capabilities, context, jits
from .._jax.compiling import Program
from .._jax.context import Context
from .._jax.executable import CallingConvention, Executable
from .._jax.signature import Signature
from .._reasons import Code, Fallback, Reason
from .._signals import letting_signals_through
from .._steps.accept import accept
from .._steps.certify import CompiledHere
from .._steps.key import key
from .._steps.load import load, unpack
from .._steps.look_up import Missed, look_up
from .._steps.trace import computes_alike
from .._steps.values import Artifact, Found, Keyed, Policy, Request, Stopwatch
from .._storage import functions, verdicts
from .._storage.store import Store
from .._unmocked import time
from . import effects, history
from .last_run import LastRun

if TYPE_CHECKING:
    from .certifying import Certification, Certifier

_CHEAP_KEY = 0.02  # Seconds.
_BEARABLE_LOSS, _BEARABLE_SHARE = 0.3, 0.05  # Seconds, and of the whole run.
_PATIENCE = 1  # Seconds.
_SLOW_TRACE = 0.1  # Seconds. Such a trace is worth skipping, and only a call with an executable can skip it.
_MOST_SIGNATURES = 2048  # For one function, as in JAX's own caches.


class Listener(Protocol):
    def settle(self) -> None: ...

    def spent(self, seconds: float) -> None: ...
    def skipped(self, found: Found, seconds: float) -> None: ...

    def traced(self, name: str, seconds: float, reason: Reason) -> None: ...


class _Traced(NamedTuple):
    """A key whose trace JAX would keep, and could use again for another call."""

    key: str
    label: str
    digest: str
    code: frozenset[types.CodeType]


class _Known:
    """What has become of one function's calls."""

    def __init__(self) -> None:
        self.executables: dict[Any, Executable | None] = {}  # None where JAX serves them.
        self.traced: dict[Signature, _Traced] = {}
        self.calls_in_traces = 0


class Skipper:
    def __init__(self, store: Store, last_run: LastRun, retrace: str, interpret: str, listener: Listener) -> None:
        self.store, self.last_run, self.interpret, self.listener = store, last_run, interpret, listener
        self._policy = Policy(store.folder or False, retrace)
        self._known: weakref.WeakKeyDictionary[Any, _Known] = weakref.WeakKeyDictionary()
        self._by_code: defaultdict[types.CodeType, dict[str, _Traced]] = defaultdict(dict)
        self._asked: set[str] = set()
        self._losses: defaultdict[str, float] = defaultdict(float)  # By call: our time, less the time that it saved.
        self._began = time.perf_counter()
        self._certifier: Certifier | None = None
        self._thread, self._lock = threading.local(), threading.RLock()
        calling.clear_with_jax(self)

    def cache_clear(self) -> None:
        self._known.clear()
        self._by_code.clear()

    def forget(self, function: Any) -> None:
        with contextlib.suppress(TypeError):
            self._known.pop(function, None)

    @letting_signals_through
    def choose(
        self, jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Executable, list[Any]] | jits.Watcher | None:
        if not context.is_outermost():
            self._note_call_in_a_trace(jitted)
            return None
        if getattr(self._thread, "is_busy", False) or not self._may_serve() or jits.wraps_a_trace(jitted):
            return None
        self._thread.is_busy = True
        try:
            signature, arrays = Signature.of(jitted, args, kwargs)
            known = self._known.get(jitted._fun) or self._known.setdefault(jitted._fun, _Known())
            index = signature, context.call_context(), jits.options_of(jitted)
            chosen: Executable | jits.Watcher | None = known.executables.get(index, known)  # type: ignore[arg-type]
            if chosen is known:  # type: ignore[comparison-overlap]
                with _process.collector_paused():
                    chosen = self._first_call(jitted, signature, known)
                if len(known.executables) >= _MOST_SIGNATURES:
                    known.executables, known.traced = {}, {}
                known.executables[index] = chosen if isinstance(chosen, Executable) else None
        except Exception:  # JAX may well take what we cannot describe, and if it does not, its error is the one to see.
            log_ignored("keying a call")
            return None
        finally:
            self._thread.is_busy = False
        return (chosen, arrays) if isinstance(chosen, Executable) else chosen

    def _may_serve(self) -> bool:
        if _process.is_unsafe_fork() or verdicts.is_probing() or not self.store.root:
            return False
        self.listener.settle()
        return not (capabilities.why_not("interception") or context.why_only_jit() or context.wants_to_see_traces())

    def _first_call(self, jitted: Any, signature: Signature, known: _Known) -> Executable | jits.Watcher:
        started, now = time.perf_counter(), Context.current()
        request = Request(history.qualified_name(jitted), jitted, signature, now, self._policy.in_force())
        miss = _Miss(self, request)
        if self._expects_to_interpret(jitted, miss.name):
            miss.is_key_postponed, miss.reason = True, Reason(Code.WAS_INTERPRETED)
            return miss
        try:
            if self.last_run.key_cost(miss.name):
                raise Fallback(Code.COSTLY_KEY)
            miss.keyed = keyed = key(request, observer := Observer(now))
            self.last_run.begin()
            miss.key_seconds = time.perf_counter() - started
            if not keyed.snapshot.fingerprint.is_jaxs_own:
                known.traced[signature] = miss.traced = self._note_trace(keyed, request.label)
            found = self._find(keyed)
            if isinstance(found, Found) and keyed.policy.retrace == "verify":
                miss.expected = found
            elif isinstance(found, Found):
                self._losses[miss.name] += time.perf_counter() - started - found.evidence.seconds
                executable = self._load(request, keyed, found)
                self.listener.skipped(found, time.perf_counter() - started)
                return executable
            else:
                miss.reason = found.reason or miss.reason
                miss.certification = self._certification(request, keyed, observer, found)
        except Fallback as fallback:
            miss.reason = fallback.reason
            self._losses[miss.name] += time.perf_counter() - started
        self.listener.spent(time.perf_counter() - started)
        return miss

    def _expects_to_interpret(self, jitted: Any, name: str) -> bool:
        """Most eager operations are interpreted and need no key. The last run tells of the others, and of the rest."""
        if self.interpret == "never" or self.last_run.is_noted(f"compiled {name}"):
            return False
        return jits.is_an_operation(jitted) or (
            self.interpret == "exact" and self.last_run.is_noted(f"interpreted {name}")
        )

    def _find(self, keyed: Keyed) -> Found | Missed:
        checker = Checker(keyed.snapshot.fingerprint.is_jaxs_own)
        find = functools.partial(look_up, keyed, self.store, checker, is_for_plain_jit=True)
        remote = None if isinstance(found := find(), Found) else self.store.remote
        # A slow answer is not waited for. It goes on beside the trace, and brings the executable that will be wanted.
        answered = futures.wait([remote.fetch(self.store, functions.KIND, keyed.key)], _PATIENCE).done if remote else ()
        return find() if any(fetch.result() for fetch in answered) else found

    def certification_after_the_trace(self, miss: "_Miss", request: Request) -> "Certification | None":
        """JAX's own code changes nothing that it reaches, so its key is the same after its trace as before."""
        keyed = key(request, observer := Observer(request.context))
        if not keyed.snapshot.fingerprint.is_jaxs_own or isinstance(found := self._find(keyed), Found):
            return None
        miss.keyed = keyed
        return self._certification(request, keyed, observer, found)

    def _may_be_an_earlier_jobs(self, keyed: Keyed, state: Guard) -> bool:
        """Whether to try another worker. It is done once, for state in a module that the function does not name."""
        if state.module in keyed.snapshot.fingerprint.modules or self.last_run.is_noted(keyed.key):
            return False
        self.last_run.note(keyed.key)
        return True

    def _load(self, request: Request, keyed: Keyed, found: Found) -> Executable:
        assert request.signature
        if found.evidence.speaks:
            raise Fallback(Code.SPEAKS)

        def preloaded(convention: CallingConvention) -> Any:
            wanted = found.artifact.program_key, found.artifact.program, convention.devices, convention.options
            return None if convention.fields["host_callbacks"] else self.last_run.take(*wanted)

        loaded = load(found.artifact, request.signature, keyed.objects, True, preloaded=preloaded)
        effects.import_again(
            found.evidence, loaded.writes, keyed.snapshot.fingerprint, functions.page_reader(self.store)
        )
        effects.warn_again(found.evidence, keyed.objects, is_for_plain_jit=True)
        writes.replay(loaded.writes)
        return loaded.executable

    def _certification(
        self, request: Request, keyed: Keyed, observer: Observer, missed: Missed
    ) -> "Certification | None":
        if missed.state and not self._may_be_an_earlier_jobs(keyed, missed.state):
            reason = Reason(Code.STATE_DIFFERS, str(missed.state))
            accept(Evidence().refused(reason, missed.state), keyed.key, request.label, self.store)
            raise Fallback(*reason)
        if not self.last_run.deserves_a_worker(history.call_name(request), keyed.key):
            raise Fallback(Code.RESTING)
        from .certifying import Certifier  # A run that only hits never pays for importing this.
        from .pipeline import Plan

        with self._lock:
            if keyed.key in self._asked:
                return None
            self._asked.add(keyed.key)
            if not self._certifier or not self._certifier.is_usable:
                self._certifier = Certifier(self.store, self.listener.spent)
            plan = Plan(request, Stopwatch(), 0, keyed, reason=missed.reason)
            return self._certifier.prepare(plan, observer, missed.state)

    def finish(self) -> None:
        """If skipping has not paid in this run, the calls that lost time get no key in the next."""
        losses = self._losses.copy()
        if sum(losses.values()) > max(_BEARABLE_LOSS, _BEARABLE_SHARE * (time.perf_counter() - self._began)):
            for name in [name for name, loss in losses.items() if loss > 0]:
                self.last_run.note_key_cost(name, losses[name])
        if self._certifier:
            self._certifier.finish()

    def lowered(self, jitted: Any, seconds: float) -> None:
        self.listener.traced(history.qualified_name(jitted), seconds, Reason(Code.LOWERED_BY_HAND))

    # JAX keeps a trace, and uses it again even after what it read has changed. A skipped trace is not there to be used,
    # so the keys of a program that relies on this are withdrawn.

    def _note_trace(self, keyed: Keyed, label: str) -> _Traced:
        reached = [value for value in keyed.objects if type(value) is types.FunctionType]
        code = frozenset(
            f.__code__ for f in reached if not libraries.is_core(str(f.__globals__.get("__name__")).partition(".")[0])
        )
        traced = _Traced(keyed.key, label, keyed.snapshot.fingerprint.digest, code)
        for each in code:
            self._by_code[each][keyed.key] = traced
        return traced

    def _note_call_in_a_trace(self, jitted: Any) -> None:
        try:
            known = self._known.get(jitted._fun)
        except TypeError:
            return
        if known is None or not known.traced:
            return
        known.calls_in_traces += 1
        if known.calls_in_traces.bit_count() == 1:  # Fingerprinting is costly, so check only on calls 1, 2, 4, 8...
            for signature, traced in list(known.traced.items()):
                with contextlib.suppress(Fallback):
                    if Observer(Context.current()).snapshot(jitted, signature).fingerprint.digest != traced.digest:
                        self._withdraw(known.traced.pop(signature))

    def withdraw_those_before(self, traced: _Traced) -> None:
        for code in traced.code:
            for earlier in itertools.takewhile(
                lambda other: other.key != traced.key, list(self._by_code[code].values())
            ):
                self._withdraw(earlier)

    def _withdraw(self, traced: _Traced) -> None:
        with self._certifier.publishing if self._certifier else contextlib.nullcontext():
            if self._certifier:
                self._certifier.withdrawn.add(traced.key)
            accept(Evidence(refusal=Reason(Code.TRACE_REUSED)), traced.key, traced.label, self.store)


class _Miss(jits.Watcher):
    """A call that JAX traces and compiles."""

    keyed: Keyed | None = None
    traced: _Traced | None = None
    expected: Found | None = None  # A hit that is to be verified.
    certification: "Certification | None" = None
    reason = Reason(Code.NEW)
    key_seconds = 0.0
    is_key_postponed = False

    def __init__(self, skipper: Skipper, request: Request) -> None:
        assert request.signature
        self._skipper, self._request = skipper, request
        self.name = history.call_name(request)
        self._supplied: tuple[Program, Artifact, Any] | None = None
        self._convention: CallingConvention | None = None
        self._seconds = 0.0

    def __enter__(self) -> None:
        self._journal = (
            writes.Journal(self.keyed.objects) if self.keyed and self.traced and self.certification else None
        )
        self._started = time.perf_counter()

    def wants_an_executable(self) -> bool:
        is_slow = time.perf_counter() - self._started > _SLOW_TRACE
        return is_slow and context.is_outermost() and not jits.is_an_operation(self._request.jitted)

    def will_compile(self) -> None:
        """A call that raises, is interpreted or is served from JAX's memory never gets here, and so costs no worker."""
        try:
            if self.certification:
                self.certification.send()
        except Fallback as fallback:
            self.certification, self.reason = None, fallback.reason

    def supplied(self, program: Program, artifact: Artifact, loaded: Any, asked: float) -> None:
        self._supplied, self._seconds = (program, artifact, loaded), asked - self._started

    def saw(self, unloaded: Any, out_tree: Any, constants: list[Any]) -> None:
        if self._supplied and self._supplied[2] is unloaded.xla_executable:
            self._convention = CallingConvention.of(unloaded, self._supplied[0].options, [], out_tree, constants)

    @letting_signals_through
    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        here, keyed, label = self._convention, self.keyed, self._request.label
        if self.could_be_interpreted and self.is_key_postponed:  # Its trace is as quick as a key would be.
            here = None
        if (cost := self._key_cost()) > max(self._seconds, _CHEAP_KEY):
            self._skipper.last_run.note_key_cost(self.name, cost)
        if (
            self._skipper.interpret != "never"
            and not error
            and (here or not jits.is_an_operation(self._request.jitted))
        ):
            self._skipper.last_run.note(f"{'compiled' if here else 'interpreted'} {self.name}")
        if self.is_key_postponed and here and not error:
            try:
                self.certification = self._skipper.certification_after_the_trace(self, self._request)
                self.will_compile()
            except Exception as failure:  # The call has its result, and must not lose it.
                log_ignored("sending a call to a worker")
                self.reason = getattr(failure, "reason", self.reason)
        report = functools.partial(self._skipper.listener.traced, label, self._seconds)
        if self.certification and here and not error:
            self._compare(self.certification, here, report)
        elif self.certification:
            self.certification.end()
        elif not self.expected:
            report(self.reason)
        elif here and keyed and self._supplied:
            stored, _ = unpack(self.expected.artifact.convention, keyed.objects, True)
            if not computes_alike(stored, here) or self.expected.artifact.program_key != self._supplied[1].program_key:
                raise RuntimeError(
                    f"{label}: tracing it gives another program than the one stored under its key, so it reads "
                    "something that the key cannot see. Run this program with --retrace always."
                )

    def _compare(self, certification: "Certification", here: CallingConvention, report: Callable[..., None]) -> None:
        assert self.keyed and self._supplied
        (program, artifact, _), outline = self._supplied, frozenset[str]()
        with ignoring_errors("describing what a trace gave"):  # The call has its result, and must not lose it.
            outline = copies.outline(here, self._journal.writes() if self._journal else [], self.keyed.objects)
        certification.seconds, missed = self._seconds, certification.missed
        certification.done.add_done_callback(lambda done: report(done.result() or missed))
        withdraw = functools.partial(self._skipper.withdraw_those_before, self.traced) if self.traced else lambda: None
        artifact = artifact._replace(program=artifact.program._replace(packed=b""))  # The cache has the bytes.
        certification.compare(CompiledHere(artifact, program.module_digest, here.compiled_half(), outline), withdraw)

    def _key_cost(self) -> float:
        """The first key of a process pays for much that later ones do not, so a slow one is timed again."""
        if not self._seconds or self.key_seconds < max(self._seconds, _CHEAP_KEY):
            return self._skipper.last_run.key_cost(self.name)
        started = time.perf_counter()
        with contextlib.suppress(Fallback):
            key(self._request, Observer(self._request.context))
        return time.perf_counter() - started
