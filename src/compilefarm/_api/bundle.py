"""`save` and `load`: functions in one file that runs without their source."""

import dataclasses
import inspect
import os
import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from .. import _process
from .._cache import programs, verdicts
from .._cache.entry import Entry
from .._coordinator import cached, local
from .._coordinator.batch import Batch
from .._coordinator.coordinator import Coordinator
from .._coordinator.job import Job
from .._errors import CompileError, Detour, summary
from .._jax import capabilities, context, portable, program
from .._jax.context import Context
from .._jax.signature import Leaf, Signature, Static, parameter_names
from .._keys.target import target
from .._shipping import pickler
from .._workers import resources
from . import archive, surprises
from .function import Function
from .origin import Origin


def save(functions: Mapping[str, Function[..., Any]], path: str | os.PathLike[str]) -> None:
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
    archive.write(os.fspath(path), {"target": target(), "functions": manifest}, members)


def _require(subject: str, *needed: str) -> None:
    _process.refuse_if_forked(subject)
    verdicts.settle(None)
    if lacking := capabilities.lacking(*needed):
        raise RuntimeError(f"{subject}: {lacking}. Upgrade compilefarm, or use an older JAX.")


def _describe(function: Function[..., Any], folder: str, _: None, members: dict[str, bytes]) -> dict[str, Any]:
    if failures := function._failures():
        raise next(iter(failures.values()))
    if function._plain is not function._jitted:
        raise ValueError("a filter_jit function keeps its source among its static values. Wrap it in jax.jit.")
    jobs = function._all_jobs()
    if not jobs:
        raise ValueError("it has no signature yet. Call it once, or get it from compile_all.")
    if len({job.signature for job in jobs}) < len(jobs) and all(job.signature for job in jobs):
        raise ValueError(
            "it has one signature under two JAX contexts, and a bundle can keep only one. Save them apart."
        )
    described = [_describe_job(job, f"{folder}/{number}", members) for number, job in enumerate(jobs)]
    parameters = parameter_names(function._jitted)
    return {"parameters": parameters, "options": portable.jit_options(function._jitted), "jobs": described}


def _describe_job(job: Job, stem: str, members: dict[str, bytes]) -> dict[str, Any]:
    if not (job.signature and job.executable and job.program and job.context):
        raise ValueError(f"it has no executable that can be saved: {job.reason}.")
    wiring = job.executable.wiring
    if wiring.fields["host_callbacks"]:
        raise ValueError(
            "it has a host callback (debug.print, pure_callback, error_if), which needs source. Pickle it."
        )
    statics = [(where, value) for where, _, value in job.signature.statics]
    members[f"{stem}.trees"] = _pack_trees(job.signature.tree, statics, wiring.out_tree)
    members[f"{stem}.wiring"] = pickler.dumps(wiring._replace(out_tree=None), known=[])
    members[f"{stem}.executable"] = job.program.encode()
    return {
        "files": stem,
        "arguments": job.signature.describe(job.jitted),
        "inputs": [portable.leaf_to_json(leaf) for leaf in job.signature.leaves],
        "outputs": [portable.leaf_to_json(leaf) for leaf in portable.outputs(wiring)],
        "x64": job.context.options["jax_enable_x64"],
        "placement": _placement(job.context),
        "program": job.program_key,
    }


def _placement(surroundings: Context) -> str:
    """What in the context decides where results go."""
    return f"{surroundings.options['jax_default_device']} {[device.id for device in surroundings.devices()]}"


def _pack_trees(in_tree: Any, statics: list[Any], out_tree: Any) -> bytes:
    """The standard pickle stores classes and functions by name, so no code goes in."""
    try:
        data = pickle.dumps((portable.tree_to_nodes(in_tree), statics, portable.tree_to_nodes(out_tree)), 5)
    except Exception as error:
        raise ValueError(
            f"a class or static value of its arguments or results cannot be found by name ({error}). "
            "Define it at the top of a module, or keep it out of the signature."
        ) from error
    in_tree_again, statics_again, _ = _unpack_trees(data)
    if (in_tree_again, statics_again) != (in_tree, statics):
        raise ValueError(
            f"its static data would equal nothing once loaded: {statics if statics_again != statics else in_tree}. "
            "Give that class an __eq__, as a frozen dataclass has."
        )
    return data


def _unpack_trees(data: bytes) -> tuple[Any, list[Any], Any]:
    in_nodes, statics, out_nodes = pickle.loads(data)
    return portable.tree_from_nodes(in_nodes), statics, portable.tree_from_nodes(out_nodes)


def _export(function: Function[..., Any], _: str, described: Any, members: dict[str, bytes]) -> Any:
    for job, entry in zip(list(function._jobs.values()), described["jobs"], strict=False):
        assert job.signature and job.executable and job.context
        wiring = job.executable.wiring
        with job.context.applied(), context.tracing_in(context.new_epoch()):
            lowered = program.Lowered(program.trace(job.jitted, job.signature))
            can_change = not isinstance(function.__wrapped__, Exported)
            if can_change and not local.is_same_program(lowered, job.program_key, wiring):
                raise ValueError("tracing it now gives another program than the one compiled. Compile it again first.")
            members[f"{entry['files']}.stablehlo"] = portable.export(
                job.jitted, job.signature, wiring.devices[0].platform
            )
    return described


class _Variant(NamedTuple):
    signature: Signature
    stablehlo: bytes
    outputs: list[Leaf]
    out_tree: Any

    def count_devices(self) -> int:
        return max((len(leaf.sharding.device_set) for leaf in self.outputs if leaf.sharding), default=0)


@dataclasses.dataclass(eq=False)
class Exported:
    """Stands for a bundled function's source: tracing it calls the StableHLO. Stored pickles name this class."""

    name: str
    parameters: list[str]
    options: dict[str, Any]
    variants: list[_Variant]

    @property
    def __signature__(self) -> inspect.Signature:
        kinds = inspect.Parameter
        named = [kinds(name, kinds.POSITIONAL_OR_KEYWORD) for name in self.parameters]
        return inspect.Signature([*named, kinds("_args", kinds.VAR_POSITIONAL), kinds("_kwargs", kinds.VAR_KEYWORD)])

    def jit(self) -> Any:
        return jax.jit(self, **self.options)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        jitted = self.jit()
        signature, arrays = Signature.of(jitted, args, kwargs, traced=True)
        # A trace cannot see where its arguments are, so try first the variants that fit anywhere.
        for variant in sorted(self.variants, key=_Variant.count_devices):
            if variant.signature.unplaced() == signature:
                follows_arguments = variant.count_devices() == 1 and signature != variant.signature
                outputs = [Leaf(*leaf[:3]) for leaf in variant.outputs] if follows_arguments else variant.outputs
                return variant.out_tree.unflatten(portable.call_exported(variant.stablehlo, arrays, outputs))
        known = [(variant.signature.unplaced(), ()) for variant in self.variants]
        raise TypeError(
            f"{self.name} came from a bundle, which has no source for this call: "
            f"{surprises.difference(jitted, signature, (), known)}. Save it with this signature too."
        )


def load(path: str | os.PathLike[str]) -> dict[str, Function[..., Any]]:
    """Read what `save` wrote. This runs code from the file, so load only bundles that you trust.

    On another CPU or JAX, the StableHLO is compiled in parallel, and kept in the cache.
    """
    _require("load", "export")
    path = os.fspath(path)
    manifest, members = archive.read(path)
    functions, jobs = {}, []
    for name, described in manifest["functions"].items():
        try:
            variants = [_variant(entry, members) for entry in described["jobs"]]
        except Exception as error:
            remedy = "Load it where those devices are" if isinstance(error, Detour) else "Define or import that first"
            raise ValueError(f"{path}: {name} cannot be rebuilt ({summary(error)}). {remedy}.") from error
        exported = Exported(name, described["parameters"], described["options"], variants)
        function = functions[name] = Function._of(exported.jit(), name, name, Origin(), is_precompiled=False)
        function.__name__ = function.__qualname__ = name
        for number, (entry, variant) in enumerate(zip(described["jobs"], variants, strict=True)):
            jitted = dataclasses.replace(exported, variants=[variant]).jit()
            jobs.append((function, Job(name, jitted, variant.signature, number), entry, variant))
    if capabilities.lacking(*context.SERVING):
        return functions
    here = _placement(Context.current())
    cached.load_all(
        (job, members[f"{entry['files']}.wiring"], executable, entry["program"], [], (), variant.out_tree)
        for _, job, entry, variant in jobs
        if manifest["target"] == target() and entry["placement"] == here
        if programs.fits(executable := Entry.decode(members[f"{entry['files']}.executable"]))
    )
    for x64 in False, True:
        with jax.enable_x64(x64):
            group = [(function, job, variant) for function, job, entry, variant in jobs if entry["x64"] == x64]
            _compile([job for _, job, _ in group if not job.is_done])
            for function, job, variant in group:
                if job.executable and not variant.count_devices():  # JAX commits whatever an exported program returns.
                    job.executable = job.executable.uncommitted()
                job.context = Context.current()
                function._add(job, context.call_context())
    return functions


def _variant(entry: dict[str, Any], members: dict[str, bytes]) -> _Variant:
    in_tree, statics, out_tree = _unpack_trees(members[f"{entry['files']}.trees"])
    inputs, outputs = ([portable.leaf_from_json(leaf) for leaf in entry[side]] for side in ("inputs", "outputs"))
    signature = Signature(in_tree, tuple(inputs), tuple(Static(where, type(value), value) for where, value in statics))
    return _Variant(signature, members[f"{entry['files']}.stablehlo"], outputs, out_tree)


def _compile(jobs: list[Job]) -> None:
    if not jobs:
        return
    origin, farm = Origin(), Coordinator(resources.requested_workers(None), linger=0)
    forbid = surprises.prohibition(lambda job: "its bundle was saved for another target")
    try:
        Batch(jobs, origin.store(), farm, origin.options(forbid=forbid)).run()
    finally:
        farm.close()
    if failures := {job.name: job.error for job in jobs if job.error}:
        raise CompileError(failures)
