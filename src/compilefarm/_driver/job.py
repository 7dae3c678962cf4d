"""A job, which is a request and what has become of it, and the report that users see of it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from .._steps.values import Request, Result, Route

if TYPE_CHECKING:
    import jax


@dataclass(eq=False)
class Job:
    """Only its driver writes to it. Until it is done, its result holds no more than why it missed."""

    request: Request
    result: Result
    stage: str = "queued"

    @staticmethod
    def of(request: Request) -> "Job":
        return Job(request, Result(request.label))

    @property
    def is_with_a_worker(self) -> bool:
        return self.stage in ("queued", "unpack", "trace", "lower", "compile", "compile+write")

    @property
    def is_done(self) -> bool:
        return self.stage == "done"


class Report:
    """How one job went. It follows the job, so `route` is None while the job is under way."""

    __module__ = "compilefarm"

    def __init__(self, job: Job) -> None:
        self._job = job

    @property
    def route(self) -> Route | None:
        """`cached`, `retraced`, `worker` or `local`."""
        return self._job.result.route

    @property
    def reason(self) -> str:
        """Why the job did not take a faster route. Empty for `cached`."""
        return self._job.result.prose

    @property
    def code(self) -> str | None:
        """The kind of reason, as a word that programs may rely on. None for `cached`."""
        return self._job.result.code

    @property
    def seconds(self) -> dict[str, float]:
        """Time spent, by phase."""
        return self._job.result.seconds

    @property
    def compiled(self) -> "jax.stages.Compiled | None":
        """The executable as JAX shows it, for `as_text` and the like. None unless the job succeeded."""
        from .._jax.compiling import serialize_as

        result = self._job.result
        if result.executable and result.artifact:
            serialize_as(result.executable.compiled.runtime_executable(), result.artifact.program.body)
        compiled: jax.stages.Compiled | None = (
            result.executable.compiled if result.executable else result.compiled_by_jit
        )
        return compiled

    def __repr__(self) -> str:
        return f"<Report of {self._job.result.label}: route={self.route!r}, reason={self.reason!r}>"
