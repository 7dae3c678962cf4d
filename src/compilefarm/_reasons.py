"""Why a job did not take a faster route: a code, and what it is about. Prose is made from these, and never read."""

import enum
from typing import NamedTuple

_ROOM = 200  # Characters.


@enum.unique
class Code(enum.Enum):
    """A member's name, in lower case, is `Report.code`, and must stay. Its value is its prose."""

    # Why the job missed.
    NEW = "it has not been built before"
    CHANGED = "{subject}"
    DEPENDENCY_CHANGED = "{subject} changed"
    STATE_CHANGED = "{subject}, in installed code, changed"
    EVICTED = "its entry is no longer in the cache"
    NO_CACHE = "there is no cache"
    NOT_CACHED = "it is not in the cache"
    # Why it has no function key.
    RETRACE_ALWAYS = 'retrace is "always"'
    JIT_ONLY = "{subject}, so calls go to jax.jit"
    CAPABILITY = "this JAX lacks {subject} ({detail})"
    NO_FINGERPRINT = "{subject}, which cannot be fingerprinted ({detail})"
    EDITABLE = "installed code that it uses requires {subject}, an editable install, whose edits no key can see"
    COMPILER_PASS = "a compiler pass has been registered, and no key can see what it does"
    HANDLER = "{subject} is active"
    COSTLY_KEY = "its key takes longer than its trace"
    LOWERED_BY_HAND = "`.lower()` traces in every run. Call the function itself, or use compile_all"
    WAS_INTERPRETED = "it was expected to be interpreted, and so had no key"

    # Why no worker got it.
    RESTING = "no key of its last runs was used again, so no worker was started. Run it twice with no change"
    QUEUE_FULL = "the jobs that wait for a worker would hold too much memory"
    WORKERS_OFF = "workers is 0"
    INSIDE_WORKER = "it was requested inside a worker"
    NO_INTERPRETER = "this process has no Python interpreter to start"
    COMPILE_HERE = "COMPILEFARM_COMPILE is here"
    MULTI_HOST = "the job spans several hosts, and a worker cannot join them"
    EXCLUSIVE_DEVICE = "a worker cannot open {subject}"
    NOT_PICKLED = "{subject} cannot be pickled ({detail})"
    WORKER_FAILED = "a worker {subject}"
    WORKER_DIED = "a worker died while it traced"
    # Why a worker's answer would not be the caller's.
    NOT_UNPICKLED = "a worker could not unpickle it ({subject})"
    MISSING_DEVICE = "this process has no device {subject}"
    TARGET_CHANGED = "a worker's target is not this process's: {subject} since the backend started here"
    COPY_DIFFERS = "a worker's copy of it is not the same: {subject}"
    UNREPEATABLE = "{subject} at {detail}, so it is traced every time. Pass the value in, or see COMPILEFARM_TRUST"
    NEW_OBJECT = "its result holds a new object that is equal only to itself ({subject}), so JAX's own trace serves it"
    INNER_WRITES = "tracing writes to what the inner jit or body `{subject}` uses, so JAX's own trace serves it"
    SIDE_EFFECTS = "tracing has side effects: {subject}"
    RANDOM_STATE = "tracing has side effects: the global state of `{subject}` changed"
    OUTSIDE_KEY = "tracing {subject} by a way that the key cannot follow"
    PROCESS_DEPENDENT = "{subject}, which gives another result in a worker"
    HASH_SEED = "{subject} may iterate over a set. Use `compilefarm run`, or start Python with PYTHONHASHSEED set"
    STATE_DIFFERS = "{subject} is not as a worker has it, so it has been configured or patched"
    WARNING_RAISED = "tracing gives a warning that is an error here ({subject})"
    SPEAKS = "tracing prints, logs or writes a file"
    TRACES_DIFFER = "a trace in a worker differs in {subject}"
    TRACE_REUSED = "JAX uses its trace again after what it reads has changed"
    KEY_PATHS = "a key path was asked of {subject}, and JAX does not reveal how that class names its children"
    DEVICE_LIST = "tracing asked for the list of devices, and its worker sees only some"
    WORKER_DIFFERS = "{subject} is not the same in a worker"
    RAISED = "it raised in a worker ({subject})"
    CANNOT_RETURN = "its result cannot come back from a worker ({subject})"
    OUT_OF_MEMORY = "there was too little memory to load its executable ({subject})"
    DOES_NOT_LOAD = "its executable does not load here ({subject})"
    # Why a cluster did not build it.
    MACHINE_UNFIT = "the machine is not like this one: {subject}"
    MACHINE_REFUSED = "on {subject}, {detail}"
    MACHINE_DIFFERS = "{subject} is not the same on {detail}"
    MACHINES_LOST = "{subject} machines were lost while they had it"
    CLUSTER_LOST = "the cluster's scheduler was lost"
    CLUSTER_UNFIT = "no machine of the cluster matches this one"
    CLUSTER_EMPTY = "the cluster has no machine"


_BY_ARGUMENT = "Pass that in as an argument, or move it out of the function"
_BY_TRUST = "If that reaches no result, name its package in COMPILEFARM_TRUST"
# For the reasons that recur in every run, and do not say what to do about it.
REMEDIES = {
    **dict.fromkeys([Code.NO_FINGERPRINT, Code.PROCESS_DEPENDENT, Code.STATE_DIFFERS], f"{_BY_ARGUMENT}. {_BY_TRUST}"),
    **dict.fromkeys([Code.NOT_PICKLED, Code.NOT_UNPICKLED, Code.COPY_DIFFERS, Code.OUTSIDE_KEY], _BY_ARGUMENT),
    **dict.fromkeys([Code.NEW_OBJECT, Code.CANNOT_RETURN, Code.TRACES_DIFFER, Code.TRACE_REUSED], _BY_ARGUMENT),
    **dict.fromkeys(
        [Code.SIDE_EFFECTS, Code.INNER_WRITES, Code.RANDOM_STATE, Code.SPEAKS], "Do that outside the function"
    ),
    Code.HANDLER: "Call the function outside it",
    Code.EDITABLE: "Install it without -e",
}


class Reason(NamedTuple):
    code: Code
    subject: str = ""
    detail: str = ""
    missed: "Reason | None" = None  # Why the job missed, if this says only why no worker then built it.

    def __str__(self) -> str:
        return self._words(_ROOM)

    def _words(self, room: int) -> str:
        if self.missed:
            own = self._replace(missed=None)._words(room // 2)
            return f"{self.missed._words(room - len(own))}, and {own}"
        room = max(room - len(self.code.value.format(subject="", detail="")), 60)
        subject = _shortened(self.subject, max(room - len(self.detail) * ("{detail}" in self.code.value), room // 2))
        return self.code.value.format(subject=subject, detail=_shortened(self.detail, room - len(subject)))


def _shortened(text: str, room: int) -> str:
    """In the middle, since a path or an error has what matters at both ends."""
    return text if len(text) <= room else f"{text[: room // 2 - 2]} … {text[-(room // 2 - 1) :]}"


class Fallback(Exception):
    """A job cannot go on along its route, and takes a slower one."""

    def __init__(self, code: Code, subject: str = "", detail: str = "", missed: Reason | None = None) -> None:
        super().__init__(code, subject, detail, missed)
        self.reason = Reason(code, subject, detail, missed)

    def __str__(self) -> str:
        return str(self.reason)
