"""Makes the order for each job that goes to a worker: its task, what it needs, and why it missed."""

import dataclasses
import functools
from collections import defaultdict
from typing import TYPE_CHECKING, NamedTuple

from .._executors import resources, startups
from .._executors.messages import Task
from .._executors.scheduler import Needs
from .._executors.tasks import TaskBuilder, lowering_only
from .._fingerprint.snapshot import Observer
from .._reasons import Code, Fallback, Reason
from . import history
from .job import Job
from .pipeline import Plan

if TYPE_CHECKING:
    from .batch import Batch


class Order(NamedTuple):
    task: Task
    needs: Needs
    parts: dict[str, str]  # The key's, to remember for explaining a later miss.
    history_index: str
    has_passed_over_an_entry: bool  # For its state, which only the caller's thread can check.
    wants_a_new_worker: bool = False

    @property
    def only_lowers(self) -> bool:
        return bool(self.task.startup.platform)

    def without_devices(self, is_silent: bool = False) -> "Order":
        needs = self.needs._replace(kind=None)
        return self._replace(task=lowering_only(self.task, is_silent), needs=needs)


def with_orders(
    batch: "Batch", observer: Observer, plans: dict[Job, Plan], given: TaskBuilder | None = None
) -> dict[Job, Plan]:
    """A function is pickled once for all its jobs. A job that cannot travel gets the reason, and no order."""
    purpose, by_function = batch.purpose, defaultdict(list)
    for job in plans:
        by_function[id(job.request.jitted)].append(job)
    keep = purpose.background or any(plan.request.policy.retrace == "verify" for plan in plans.values())
    builder = functools.cache(lambda: given or TaskBuilder(observer, purpose.background, keep))
    here = startups.why_compile_here(batch.pool.has_cluster)
    groups, ordered = list(by_function.values()), {}
    for group in groups:
        try:
            parcel = builder().parcel([(job.request, plans[job].keyed) for job in group])
        except Fallback as fallback:
            if len(group) > 1:  # The fault may lie in one signature alone.
                groups += [[job] for job in group]
            else:
                ordered[group[0]] = plans[group[0]]._replace(reason=fallback.reason)
            continue
        for index, job in enumerate(group):
            request, _, _, keyed, found, _, reason, _ = plans[job]
            assert keyed
            store = batch.store(request)
            task = builder().task(request, keyed, parcel, index, store.root and store.folder, purpose.only_counts)
            needs = Needs(memory=resources.WORKER_MEMORY, urgency=purpose.urgency, kind=task.kind)
            if batch.pool.has_cluster and task.startup.gpus and startups.why_compile_here(has_cluster=False):
                batch.pool.for_the_cluster.add(task.kind)
            is_eager = purpose.is_for_plain_jit and keyed.snapshot.fingerprint.is_jaxs_own  # Nobody edits those.
            parts = history.labelled_parts(request, keyed) if store.root and not is_eager else {}
            if last := (history.recall(store, request) if parts else None):
                needs = needs._replace(seconds=last.seconds, memory=last.memory)
            has_passed_over = bool(reason and reason.code in (Code.STATE_CHANGED, Code.EVICTED))
            if not found and not reason:
                reason = history.explain(last, parts) if store.root else Reason(Code.NO_CACHE)
            task = dataclasses.replace(task, asks_for_programs=True) if store.has_remote else task
            order = Order(task, needs, parts, history.index(request), has_passed_over)
            if purpose.is_for_plain_jit:  # In the order of the calls, whatever they took before.
                order = order._replace(needs=Needs(urgency=purpose.urgency)).without_devices(is_silent=True)
            elif here:
                order, reason = order.without_devices(), reason and here._replace(missed=reason)
            ordered[job] = plans[job]._replace(order=order, reason=reason)
    return ordered
