"""`compile_all` and `Farm`. Importing this imports no JAX, so that a farm's fork server can start first."""

from collections.abc import Callable, Mapping, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, Self, TypedDict, TypeVar, Unpack, overload

from .. import _process
from .._executors import resources
from .._executors.pool import WorkerPool
from .._storage.store import CacheOption, resolve_folder

if TYPE_CHECKING:
    from .function import Function

Retrace = Literal["auto", "always", "verify"]
Interpret = Literal["exact", "all", "never"]
_Name = TypeVar("_Name")

_IDLE_SECONDS = 60


class _Options(TypedDict, total=False):
    wait: bool
    timeout: float | None
    progress: bool | None
    errors: Literal["raise", "defer"]
    retrace: Retrace
    salt: str | None
    interpret: Interpret | None


class _AllOptions(_Options, total=False):
    workers: int | None
    cache: CacheOption


class Farm:
    """Keeps workers alive between calls to `compile_all`. Use it in a `with` statement.

    Opened before `import jax`, it overlaps its own import of JAX with yours. `cluster` is a Dask `Client` or a
    scheduler's address. `workers` then counts the local workers beside it.
    """

    __module__ = "compilefarm"

    def __init__(self, workers: int | None = None, cache: CacheOption = None, cluster: Any = None) -> None:
        self._cache, self._cluster = resolve_folder(cache), cluster
        self._pool = WorkerPool(resources.requested_workers(workers), _IDLE_SECONDS, cluster)

    def __enter__(self) -> Self:
        if not self._pool.is_usable:
            self._pool = WorkerPool(self._pool.workers, _IDLE_SECONDS, self._cluster)
        self._pool.keep_fork_server()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._pool.close()

    @overload
    def compile_all(
        self, functions: Mapping[_Name, Any], specs: Any = None, **options: Unpack[_Options]
    ) -> "dict[_Name, Function[..., Any]]": ...
    @overload
    def compile_all(
        self, functions: Sequence[Callable[..., Any]], specs: Any, **options: Unpack[_Options]
    ) -> "list[Function[..., Any]]": ...
    @overload
    def compile_all(
        self, functions: Callable[..., Any], specs: Any, **options: Unpack[_Options]
    ) -> "Function[..., Any]": ...
    def compile_all(self, functions: Any, specs: Any = None, **options: Unpack[_Options]) -> Any:
        """Like `compilefarm.compile_all`, with this farm's workers and cache."""
        if not self._pool.is_usable:
            raise RuntimeError("this Farm is closed, or belongs to another process. Open a new one.")
        with _process.collector_paused():
            from . import request

        return request.compile_all(functions, specs, self._pool, self._cache, **options)


@overload
def compile_all(
    functions: Mapping[_Name, Any], specs: Any = None, **options: Unpack[_AllOptions]
) -> "dict[_Name, Function[..., Any]]": ...
@overload
def compile_all(
    functions: Sequence[Callable[..., Any]], specs: Any, **options: Unpack[_AllOptions]
) -> "list[Function[..., Any]]": ...
@overload
def compile_all(functions: Callable[..., Any], specs: Any, **options: Unpack[_AllOptions]) -> "Function[..., Any]": ...
def compile_all(
    functions: Any,
    specs: Any = None,
    *,
    workers: int | None = None,
    cache: CacheOption = None,
    wait: bool = True,
    timeout: float | None = None,
    progress: bool | None = None,
    errors: Literal["raise", "defer"] = "raise",
    retrace: Retrace = "auto",
    salt: str | None = None,
    interpret: Interpret | None = None,
) -> Any:
    """Compile functions in parallel workers, or load them from the cache, and return them ready to call.

    Args:
        functions: One function, a list of them, a mapping of names to them, or a mapping of names to
            `(function, spec)`. A `jax.jit` object keeps its options. The result has the same shape.
        specs: For each function, or once for all, a tuple of arguments or a `Spec`. A list of those gives one
            function several signatures.
        workers: At most this many. 0 compiles in this process. Default: `COMPILEFARM_WORKERS`, or what fits.
        cache: A folder, or False. Default: `COMPILEFARM_CACHE`, or the user's cache folder.
        wait: False returns at once. A call then waits for its own job only.
        timeout: Seconds for one job in a worker.
        progress: Whether to draw a bar. Default: on a terminal or in a notebook, after a second.
        errors: "raise" raises one `CompileError` after the other jobs finish. "defer" raises when a function is used.
        retrace: "always" traces here every time. "verify" does that too, as a check on the cache.
        salt: A string added to the keys.
        interpret: With "all" and `wait=False`, a call whose job has not ended is interpreted, which rounds differently.
    """
    with _process.collector_paused():
        from . import request

    folder = resolve_folder(cache)
    pool = WorkerPool(resources.requested_workers(workers), linger=0)
    try:
        return request.compile_all(
            functions, specs, pool, folder, wait, timeout, progress, errors, retrace, salt, interpret
        )
    except BaseException:
        wait = True
        raise
    finally:
        if wait:
            pool.close()
