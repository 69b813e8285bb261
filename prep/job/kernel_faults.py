"""What a job does once the guard has found the kernel wrong, so that no rerun publishes wrong ids.

Only a sample is checked. So the stored parts may be wrong too, and a rerun's sample might miss the fault.
"""

from prep import storage
from prep.errors import KernelFaultError
from prep.job.setup import discard_work
from prep.resolve.step import Job
from prep.version import VERSION


def record_kernel_fault(job: Job, fault: KernelFaultError) -> KernelFaultError:
    """Remove the job's parts, and leave a note in scratch. Return the error to raise."""
    job.lease.check()
    discard_work(job)
    storage.write(_note(job), str(fault).encode(errors="replace"))
    return KernelFaultError(f"{fault}\nThe job's stored parts may be wrong too, so they were removed.")


def refuse_a_wrong_kernel(job: Job) -> None:
    if job.execution.engine == "reference" or job.execution.force:
        return
    if fault := storage.read_if_present(_note(job)):
        raise KernelFaultError(
            f"An earlier run of this job found the kernel wrong. {fault.decode(errors='replace')}\n"
            "To try the kernel again, set execution.force=true."
        )


def _note(job: Job) -> str:
    return job.scratch.file(job.identity.fingerprint, f"kernel-fault-{VERSION}")
