"""`save` and `load`: functions in one file that runs without their source."""

import contextlib
import copy
import os
from collections.abc import Mapping
from typing import Any

import jax

from .. import _process
from .._driver.batch import Batch, Purpose
from .._driver.job import Job
from .._driver.shipped import Shipped, load_all
from .._errors import CompileError, summary
from .._executors import resources
from .._executors.pool import WorkerPool
from .._fingerprint import wrappers
from .._fingerprint.target import is_ours, target
from .._jax import capabilities, context, objects, portable
from .._jax.context import Context, new_epoch
from .._jax.signature import parameter_defaults, parameter_names
from .._reasons import Fallback
from .._shipping import pickler
from .._signals import letting_signals_through
from .._steps.trace import gives, trace_request
from .._steps.values import Artifact, Policy, Stopwatch
from .._storage import verdicts
from .._storage.entry import Entry
from . import archive, opaque, surprises
from .exported import Exported, _Variant, is_plain, signature_from, signature_of
from .function import Function

_Path = str | bytes | os.PathLike[str] | os.PathLike[bytes]


@letting_signals_through
def save(functions: Mapping[str, Function[..., Any]], path: _Path) -> None:
    """Write the functions' executables, with portable StableHLO for other machines, to one file.

    Raises `CompileError`, and writes nothing, if one of them cannot run without its source.
    """
    if not isinstance(functions, Mapping) or not all(isinstance(name, str) for name in functions):
        raise TypeError("save: functions must be a dict whose keys are strings. Write {'name': function}.")
    _require("save", "export", *context.SERVING)
    for name, function in functions.items():
        if not isinstance(function, Function):
            raise TypeError(f"save: {name!r} is a {type(function).__name__}. Give what compile_all or jit returned.")
    # Everything that can be refused without tracing is refused before anything is traced.
    members: dict[str, bytes] = {}
    manifest: dict[str, Any] = {}
    failures: dict[str, BaseException] = {}
    for step in _describe, _export:
        for number, (name, function) in enumerate(functions.items()):
            try:
                manifest[name] = step(function, str(number), manifest.get(name), members)
            except Exception as error:
                failures[name] = error
        if failures:
            raise CompileError(failures)
    archive.write(os.fsdecode(path), {"target": target(), "functions": manifest}, members)


def _require(subject: str, *needed: str) -> None:
    _process.refuse_if_forked(subject)
    verdicts.settle(None)
    if lacking := capabilities.lacking(*needed):
        raise RuntimeError(f"{subject}: {lacking}. Upgrade compilefarm, or use an older JAX.")


def _describe(function: Function[..., Any], folder: str, _: None, members: dict[str, bytes]) -> dict[str, Any]:
    function._compile_interpreted()
    if failures := function._failures():
        raise next(iter(failures.values()))
    jobs = function._all_jobs()
    if not jobs:
        raise ValueError("it has no signature yet. Call it once, or get it from compile_all.")
    if len({job.request.signature for job in jobs}) < len(jobs) and all(job.request.signature for job in jobs):
        raise ValueError(
            "it has one signature under two JAX contexts, and a bundle can keep only one. Save them apart."
        )
    source = wrappers.source_among_statics(function._original)
    described = [_describe_job(job, source, f"{folder}/{number}", members) for number, job in enumerate(jobs)]
    extras = {"defaults": _defaults(function._jitted), "wrapper": wrappers.describe(function._original)}
    members[f"{folder}/extras"] = opaque.dumps(extras)
    parameters = parameter_names(function._jitted)
    return {"parameters": parameters, "options": portable.jit_options(function._jitted), "jobs": described} | {
        "extras": f"{folder}/extras"
    }


def _defaults(jitted: Any) -> dict[str, Any]:
    if isinstance(source := objects.function_of(jitted), Exported):
        return dict(source.defaults)
    return {name: default for name, default in parameter_defaults(jitted).items() if is_plain(default)}


def _describe_job(job: Job, source: Any, stem: str, members: dict[str, bytes]) -> dict[str, Any]:
    request, result = job.request, job.result
    if not (request.signature and result.executable and result.artifact):
        raise ValueError(f"it has no executable that can be saved: {result.prose}.")
    convention = result.executable.convention
    if convention.fields["host_callbacks"]:
        raise ValueError(
            "it has a host callback (debug.print, pure_callback, error_if), which needs source. Pickle it."
        )
    statics = [(where, value) for where, _, value in request.signature.statics]
    members[f"{stem}.trees"] = _pack_trees(request.signature.tree, statics, convention.out_tree, source)
    members[f"{stem}.wiring"] = pickler.dumps(convention._replace(out_tree=None), known=[])
    members[f"{stem}.executable"] = result.artifact.program.encode()
    return {
        "files": stem,
        "arguments": request.signature.describe(request.jitted),
        "inputs": [portable.leaf_to_json(leaf) for leaf in request.signature.leaves],
        "outputs": [portable.leaf_to_json(leaf) for leaf in portable.outputs(convention)],
        "x64": request.context.options["jax_enable_x64"],
        "placement": _placement(request.context),
        "program": result.artifact.program_key,
    }


def _placement(found: Context) -> str:
    """What in the context decides where results go."""
    return f"{found.options['jax_default_device']} {[device.id for device in found.devices()]}"


def _pack_trees(in_tree: Any, statics: list[Any], out_tree: Any, source: Any) -> bytes:
    try:
        given, callables = opaque.hidden((portable.tree_to_nodes(in_tree), statics), source)
        out_nodes, returned = opaque.hidden(portable.tree_to_nodes(out_tree))
        data = opaque.dumps((*given, out_nodes))
    except Exception as error:
        raise ValueError(
            f"a class or static value of its arguments or results cannot be found by name ({error}). "
            "Define it at the top of a module, or keep it out of the signature."
        ) from error
    if made := returned.keys() - callables.keys():
        raise ValueError(f"it returns a function that it made, {made.pop()}, which needs source. Pickle it.")
    in_nodes, statics_again, _ = opaque.loads(data)
    if (portable.tree_from_nodes(in_nodes), statics_again) != (portable.tree_from_nodes(given[0]), given[1]):
        raise ValueError(
            f"its static data would equal nothing once loaded: {statics if statics_again != given[1] else in_tree}. "
            "Give that class an __eq__, as a frozen dataclass has."
        )
    return data


def _export(function: Function[..., Any], _: str, described: Any, members: dict[str, bytes]) -> Any:
    for job, entry in zip(function._all_jobs(), described["jobs"], strict=False):
        request, result = job.request, job.result
        assert request.signature and result.executable and result.artifact
        convention, can_change = result.executable.convention, function._has_source
        with request.context.applied(), context.tracing_in(context.new_epoch()):
            with wrappers.around_a_trace(request.jitted):
                exported = portable.export(request.jitted, request.signature, convention.devices[0].platform)
            if can_change and not gives(
                trace_request(request, new_epoch(), Stopwatch()), result.artifact.program_key, convention
            ):
                raise ValueError("tracing it now gives another program than the one compiled. Compile it again first.")
        members[f"{entry['files']}.stablehlo"] = exported
    return described


@letting_signals_through
def load(path: _Path) -> dict[str, Function[..., Any]]:
    """Read what `save` wrote. This runs code from the file, so load only bundles that you trust.

    On another CPU or JAX, the StableHLO is compiled in parallel, and kept in the cache.
    """
    _require("load", "export")
    path = os.fsdecode(path)
    manifest, members = archive.read(path)
    functions, wanted = {}, []
    for name, described in manifest["functions"].items():
        try:
            variants = [_variant(entry, members) for entry in described["jobs"]]
            exported = Exported(name, described["parameters"], described["options"], variants)
            original = _rebuilt(exported, opaque.loads(members[described["extras"]]) if "extras" in described else {})
        except Exception as error:
            remedy = "Load it where those devices are" if isinstance(error, Fallback) else "Define or import that first"
            raise ValueError(f"{path}: {name} cannot be rebuilt ({summary(error)}). {remedy}.") from error
        function = functions[name] = Function._of(original, name, name, Policy(), is_precompiled=False)
        function.__name__ = function.__qualname__ = name
        for number, (entry, variant) in enumerate(zip(described["jobs"], variants, strict=True)):
            with jax.enable_x64(entry["x64"]):
                request = function._job(variant.signature, Context.current(), number).request
            alone = copy.copy(exported)
            alone.variants = [variant]
            request = request._replace(jitted=alone.jit())
            program, convention = (members[f"{entry['files']}.{part}"] for part in ("executable", "wiring"))
            artifact = Artifact(entry["program"], Entry.decode(program), convention)
            wanted.append((function, entry, variant, Shipped(request, artifact, (), variant.out_tree)))
    if capabilities.lacking(*context.SERVING):
        return functions
    here = _placement(Context.current()) if is_ours(manifest["target"]) else None
    fitting = [item for _, entry, _, item in wanted if here is not None and entry["placement"] == here]
    loaded = dict(zip(map(id, fitting), load_all(fitting), strict=True))
    for x64 in False, True:
        with jax.enable_x64(x64):
            group = [
                (function, variant, loaded.get(id(item)) or Job.of(item.request))
                for function, entry, variant, item in wanted
                if entry["x64"] == x64
            ]
            _compile({job: function._name for function, _, job in group if not job.is_done})
            for function, variant, job in group:
                # JAX commits what an exported program returns.
                if job.result.executable and not variant.count_devices():
                    job = Job(job.request, job.result._replace(executable=job.result.executable.uncommitted()), "done")
                function._add(job, context.call_context())
    return functions


def _variant(entry: dict[str, Any], members: dict[str, bytes]) -> _Variant:
    in_nodes, statics, out_nodes = opaque.loads(members[f"{entry['files']}.trees"])
    inputs, outputs = ([portable.leaf_from_json(leaf) for leaf in entry[side]] for side in ("inputs", "outputs"))
    stablehlo = members[f"{entry['files']}.stablehlo"]
    return _Variant(signature_from(in_nodes, inputs, statics), stablehlo, outputs, portable.tree_from_nodes(out_nodes))


def _rebuilt(exported: Exported, extras: dict[str, Any]) -> Any:
    """The jit object, inside its library's own if it was saved so."""
    if defaults := extras.get("defaults"):
        exported.defaults = defaults
    if not (wrapper := extras.get("wrapper")):
        return exported.jit()

    def source(*args: Any, **kwargs: Any) -> None: ...

    source.__signature__ = signature_of(wrapper["parameters"])  # type: ignore[attr-defined]
    return wrappers.rebuild(wrapper, source, opaque.SOURCE, exported.jit())


def _compile(names: dict[Job, str]) -> None:
    forbid = surprises.prohibition(lambda _: "its bundle was saved for another target")
    with contextlib.closing(WorkerPool(resources.requested_workers(None), linger=0)) as pool:
        Batch(list(names), pool, Purpose(forbid=forbid)).run()
    if failures := {name: job.result.error for job, name in names.items() if job.result.error}:
        raise CompileError(failures)
