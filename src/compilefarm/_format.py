"""Every name and number that is stored. All later releases must still read them. See internals/formats.md."""

ENTRY_VERSION = 1
BUNDLE_VERSION = 2
PICKLE_VERSION = 1
REMOTE_VERSION = 1
# Raise one of these when a change could make an old key stand for something else. A new version of the function key
# costs each job one trace. A new version of the program key costs it a compile.
FUNCTION_KEY_VERSION = "5"
PROGRAM_KEY_VERSION = "1"
REFUSAL_VERSION = 1  # Raise this when workers learn to take jobs that they used to refuse.

Name = tuple[str, str]

# Our functions and classes that pickles refer to and keys hash, by the names that they were first stored under.
# Each keeps its parameters for ever. The standard `pickle` looks `restore` up by itself, so it cannot move. `lookup` is
# how a moved name is written, so it is itself written under its present name, which must be listed if it moves again.
_FROZEN = {
    "_api.pickling": "restore",
    "_api.bundle": "Exported _Variant",
    "_api.opaque": "Opaque",
    "_keys.makers": "blank context_variable fill lock logger memoised new ordered_set same set_state single_dispatch "
    "Sink standard_stream type_variable",
    "_keys.packages": "lookup",
    "_shipping.arrival": "bind fill_cell fill_class fill_function make_array make_cell make_class make_code "
    "make_function make_module",
    "_shipping.unpickling": "fill_stand_in make_stand_in make_strided",
    "_jax.objects": "make_array make_jit make_keys make_option make_traceback make_tree "
    "RecordedTraceback set_attributes",
    "_jax.devices": "at client",
    "_libraries.equinox": "Stack",
    "_jax.signature": "Leaf Signature Static",
    "_jax.executable": "Wiring",
}
_MOVED_MODULES = {
    "_api.bundle": "_api.exported",
    "_keys.makers": "_fingerprint.makers",
    "_keys.packages": "_fingerprint.packages",
    "_shipping.arrival": "_shipping.unpickling",
}
_RENAMED = {"Wiring": "CallingConvention"}

PRESENT_NAMES: dict[Name, Name] = {
    (f"compilefarm.{module}", name): (f"compilefarm.{_MOVED_MODULES.get(module, module)}", _RENAMED.get(name, name))
    for module, names in _FROZEN.items()
    for name in names.split()
}
STORED_NAMES = {present: stored for stored, present in PRESENT_NAMES.items()}
