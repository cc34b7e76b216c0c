"""Running things."""

import time
from collections.abc import Callable

from opmatrix.api.base import Base, build
from opmatrix_core.errors import Unavailable
from opmatrix_core.jobs import Job, JobQuery, JobRef, JobRequest

# How long `wait` bears with a service or database that is restarting.
OUTAGE_SECONDS = 120


class Jobs(Base):
    def submit(self, request: JobRequest | None = None, **fields: object) -> Job:
        """Takes a `JobRequest`, or its fields."""
        request = request or build(JobRequest, **fields)
        if self.url:
            return self.call("POST", "jobs", request, Job)
        from opmatrix_service.queue.jobs import submit

        return submit(self.store, request)

    def job(self, id: str) -> Job:
        ref = build(JobRef, id=id)
        if self.url:
            return self.call("GET", "jobs/{id}", ref, Job)
        from opmatrix_service.queue.jobs import get

        return get(self.store, ref)

    def jobs(self, **filters: object) -> list[Job]:
        """`JobQuery`. Newest first."""
        query = build(JobQuery, **filters)
        if self.url:
            return self.call("GET", "jobs", query, list[Job])
        from opmatrix_service.queue.jobs import listing

        return listing(self.store, query)

    def cancel(self, id: str) -> Job:
        ref = build(JobRef, id=id)
        if self.url:
            return self.call("POST", "jobs/{id}/cancel", ref, Job)
        from opmatrix_service.queue.jobs import cancel

        return cancel(self.store, ref)

    def wait(
        self, id: str, timeout: float | None = None, watch: Callable[[Job], None] | None = None
    ) -> Job:
        """Waits for the job, and shows each state to `watch`. Raises TimeoutError."""
        job = self.job(id)
        began = heard = time.monotonic()
        while True:
            if watch:
                watch(job)
            if job.over:
                return job
            waited = time.monotonic() - began
            if timeout is not None and waited > timeout:
                why = job.waiting or f"It has done {job.done} of {job.total} tasks."
                raise TimeoutError(f"Job {job.id} is not over after {timeout:g} s. {why}")
            ending = job.done >= 0.9 * job.total and job.state == "running"
            time.sleep(min(0.02 + waited / 10, 0.1 if ending else 0.5))
            try:
                job, heard = self.job(job.id), time.monotonic()
            except Unavailable:
                if time.monotonic() - heard > OUTAGE_SECONDS:
                    raise
