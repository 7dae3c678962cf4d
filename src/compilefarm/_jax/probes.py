"""A small trial of each capability's behaviour, for a JAX that we have not tested."""

import contextlib
import dataclasses
import types
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from .._errors import summary
from . import (
    calling,
    capabilities,
    compiling,
    context,
    executable,
    executing,
    jaxprs,
    jits,
    objects,
    portable,
    private,
    program,
    pytrees,
)
from .context import Context
from .executable import CallingConvention, Executable
from .signature import Leaf, Signature
from .target import target

_X = np.arange(4, dtype=np.float32)


def run(probes: dict[str, Callable[[], None]]) -> None:
    """Probe those capabilities that are not lost. A new thread is outside the caller's traces and contexts."""
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(1) as thread:
        thread.submit(_run, probes).result()


def _run(probes: dict[str, Callable[[], None]]) -> None:
    with jax.disable_jit(False), jax.transfer_guard("allow"), jax.no_tracing(False), jax.debug_key_reuse(False):
        jax.devices()  # A backend that does not start is the user's error to see, and no fault of a capability.
        for name, probe in probes.items():
            try:
                if not capabilities.why_not(name):
                    probe()
            except Exception as error:
                capabilities.note_failed_probes({name: f"its probe failed with {summary(error)}"})


def _expect(holds: Any, what: str) -> None:
    if not holds:
        raise AssertionError(what)


def _sample(gain: float = 2) -> Any:
    return jax.jit(lambda unused, a: {"out": a * gain})


def _signature() -> None:
    jitted: Any = jax.jit(lambda a, n, *, k: a, static_argnums=1)
    placed = jax.device_put(_X, jax.local_devices()[0])
    signature, arrays = Signature.of(jitted, ([placed, _X], 3), {"k": 1.0})
    expected = [((4,), False, placed.sharding, None), ((4,), False, None, None), ((), True, None, None)]
    found = [(leaf.shape, leaf.weak_type, leaf.sharding, leaf.layout) for leaf in signature.leaves]
    _expect(found == expected and signature.arguments(arrays)[0][1] == 3, "a signature was misread")
    on_host = jax.typeof(placed).update(memory_space=jax.memory.Space.Host)
    traced = jax.jit(lambda a: None).trace(signature.leaves[0]._replace(aval=on_host).abstract())
    _expect(traced.jaxpr.in_avals == [on_host], "an argument lost its type")
    states = [private.trace_state_clean()]
    jax.eval_shape(lambda a: states.append(private.trace_state_clean()), _X)
    _expect(states == [True, False], "a trace went unnoticed")


def _expect_to_carry(manager: Callable[[], Any]) -> None:
    before = Context.current(), context.call_context()
    with manager():
        inside = Context.current(), context.call_context()
    _expect(inside[0] != before[0] and inside[1] != before[1], "a context went unnoticed")
    with inside[0].applied():
        _expect((Context.current(), context.call_context()) == inside, "a context could not be set again")
    _expect((Context.current(), context.call_context()) == before, "a context was left behind")


def _mesh() -> Any:
    return jax.sharding.Mesh(np.array(jax.local_devices()[:1]), "probe")


def _legacy_mesh() -> None:
    with _mesh():
        _expect(private.thread_resources.env.physical_mesh == _mesh(), "the mesh went unnoticed")
    with context.under_legacy_mesh(_mesh()):
        _expect(private.thread_resources.env.physical_mesh == _mesh(), "the mesh could not be set again")


def _context() -> None:
    _expect_to_carry(lambda: jax.enable_x64(not jax.config.values["jax_enable_x64"]))
    _expect_to_carry(lambda: jax.set_mesh(_mesh()))
    private.register_cache(type("Cache", (), {"cache_clear": int})(), "a probe")
    traces: list[None] = []
    jitted: Any = jax.jit(lambda a: traces.append(None))
    for _ in range(2):
        with context.tracing_in(context.new_epoch()):
            jitted.trace(_X)
    _expect(len(traces) == 2, "an old trace was reused")
    _expect(id(jitted.__wrapped__) in context.traced_functions(), "a trace that JAX holds was not found")


def _program_cache() -> None:
    programs = []

    def provide(found: compiling.Program) -> Any:
        programs.append(found.parts() | target())
        _expect(found.custom_calls() == [] and found.name, "a program was misread")
        return found.load(found.serialize(found.compile()))

    with compiling.providing(provide):
        for gain, options in (2, {}), (2, {}), (3, {}), (2, {"xla_embed_ir_in_executable": True}):
            result = _sample(gain).lower(_X, _X).compile(options)(_X, _X)
            _expect(result["out"].tolist() == (_X * gain).tolist(), "an executable gave a wrong result")
    first, same, *others = programs
    _expect(len(others) == 2 and first == same and first not in others, "programs were not told apart")


def _compiled() -> tuple[Any, CallingConvention]:
    return program.Lowering(_sample().trace(_X, _X)).compile(compiling.Program.compile)


def _lower() -> None:
    lowering = program.Lowering(_sample().trace(_X, _X))
    _, convention = [lowering.compile(compiling.Program.compile) for _ in range(2)][1]
    _expect(
        convention.results_depend_on() == ([1], []) and convention.out_tree.unflatten([0]) == {"out": 0},
        "a lowering was misread",
    )


def _loaded() -> Executable:
    compiled, convention = _compiled()
    data = convention.devices[0].client.serialize_executable(compiled)
    return Executable(convention.load(data), convention, jax.tree.structure(((0, 0), {})))


def _load() -> None:
    loaded = _loaded()
    _expect(loaded.run([_X, -_X])[0].tolist() == (-2 * _X).tolist(), "a loaded executable gave a wrong result")
    _expect(loaded.compiled(_X, _X)["out"].tolist() == (2 * _X).tolist(), "its Compiled gave a wrong result")
    executable.initialise(["lapack_sgetrf_ffi", "cuhybrid_eig_real"])


def _fast_call() -> None:
    loaded, asked = _loaded(), []

    def choose(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        asked.append(len(args[0]))
        return (loaded, list(args)) if len(args[0]) == 4 else _sample()

    call = calling.cpp_dispatcher(_sample(), choose)
    results = [call(a, a)["out"].tolist() for a in (_X, -_X)]
    _expect(results == [(2 * _X).tolist(), (-2 * _X).tolist()], "a call gave a wrong result")
    with compiling.providing(compiling.Program.compile):
        call(_X[:1], _X[:1])
    _expect(asked == [4, 1], "the dispatcher did not ask once for each signature")
    placed = private.shard_arg(_X, loaded.convention.fields["input_shardings"][0], None)
    _expect(placed.tolist() == _X.tolist(), "an argument was not placed")


def _user_pytrees() -> None:
    fields = dataclasses.make_dataclass("Fields", ["first", "static", "second"])
    node, held = type("Node", (), {}), type("Held", (), {})
    functions: Any = lambda _: ((), None), lambda *_: None
    jax.tree_util.register_dataclass(fields, ["second", "first"], ["static"])
    jax.tree_util.register_pytree_node(node, *functions)
    with pytrees.holding_registrations():
        jax.tree_util.register_pytree_node(held, *functions)
    expected = [("fields", ("second", "first"), ("static",)), ("functions", *functions), None]
    _expect(list(map(pytrees.registration, (fields, node, held))) == expected, "a registration was misread")


def _jit_hook() -> None:
    jitted: Any = jax.jit(lambda a, n: a[:n], static_argnums=1, donate_argnums=0, keep_unused=True)
    maker, arguments, *_ = objects.recipe(jitted) or ()
    again = maker(*arguments)
    _expect(again._jit_info[:] == jitted._jit_info[:], "a jit object lost an option")
    _expect(again.eval_shape(_X, 2).shape == (2,), "a jit object did not trace")


def _interception() -> None:
    loaded = _loaded()
    interceptor: Any = types.SimpleNamespace(choose=lambda jitted, args, kwargs: (loaded, list(args)))
    _expect(jits.adopt(_sample(3), interceptor)(_X, _X)["out"].tolist() == (2 * _X).tolist(), "a call went unnoticed")
    _expect(jits.options_of(_sample()) == jits.options_of(_sample(3)), "equal options were told apart")
    _expect(jits.options_of(_sample()) != jits.options_of(jax.jit(abs, donate_argnums=0)), "an option went unnoticed")
    _expect(private.hide_from_tracebacks(__file__) is private.hide_from_locations(__file__), "a file was not hidden")


def _interpreter() -> None:
    device, calls = jax.local_devices()[0], []

    def negate(call: executing.Call) -> Any:
        calls.append(
            (call.placement(), call.program().devices[0], all(jaxprs.is_stock(e.primitive) for e in call.jaxpr.eqns))
        )
        return call.answer([-call.values()[1]], (device, False))

    jitted, placed = _sample(), jax.device_put(_X, device)
    result, fastpath, asks_again = executing.miss(jitted, negate, placed, _X)
    _expect((result["out"].tolist(), fastpath, asks_again) == ((-_X).tolist(), None, True), "a call went unanswered")
    placement = (device, False) if device.platform == "cpu" and not executing.is_watched() else None
    _expect(calls == [(placement, device, True)], "a call was misread")
    _expect(executing.miss(_sample(), lambda call: None, _X, _X)[1], "a call that was passed on got no executable")
    _expect(executing.Call.of(jitted, (_X, _X), {}, [_X, _X])[0].donated == [], "a trace was misread")
    key = jax.core.ShapedArray((), jax.random.key_dtype("threefry2x32"))
    words = jax.random.key_data(jaxprs.from_numpy(jaxprs.as_keys(np.array([1, 2], np.uint32)), key, device, False))
    _expect(words.tolist() == [1, 2], "a key was not made")


def _export() -> None:
    jitted = _sample()
    signature, _ = Signature.of(jitted, (_X, _X), {})
    _expect(portable.tree_from_nodes(portable.tree_to_nodes(signature.tree)) == signature.tree, "a tree changed")
    data, weak = portable.export(jitted, signature, jax.default_backend()), Leaf((4,), _X.dtype, True)
    (result,) = jax.eval_shape(lambda *arrays: portable.call_exported(data, arrays, [weak]), _X, _X)
    _expect((result.shape, result.weak_type) == ((4,), True), "an exported program changed its type")


def _fork() -> None:
    with contextlib.suppress(TypeError):
        if jax.local_devices()[0].client in private.backends.values():
            return
    raise AssertionError("a running backend went unnoticed")


ALL = {name: globals()[f"_{name}"] for name in capabilities.ALL}
