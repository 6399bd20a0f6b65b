"""What the team's threads run. Numba compiles this.

The leader deals each stage's tasks out as one range a thread. A thread works through its own range, which keeps its
reads in one stream, and then helps with the others'. A stage ends when its tasks are done, not when every thread has
arrived, so a thread that the system has put aside delays nobody unless it holds a task.
"""

from typing import Any

from numba import njit

from minillm.backends.cpu.native.intrinsics import call, fetch_add, load_acquire, pause, records_of, store_release
from minillm.backends.cpu.native.stages import SHARE_BYTES, Job, Stage, TeamState

# No allocation and no exceptions, so the object code needs neither Numba nor Python.
native = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)
team_at, stage_at, job_at = (records_of(record.dtype()) for record in (TeamState, Stage, Job))
STAGE_BYTES = Stage.dtype().itemsize
SPINS = 400  # before each yield: 5 to 20 microseconds
IDLE_YIELDS = 200  # between steps, before a worker goes to sleep
CLAIMED_SHARE = 5  # a claim waits for the thread's stores, so it takes a fifth of the range's remaining tasks at once
# A cursor is one word: the end of a thread's range in the high half, and its next task in the low half.
LOW_HALF = 2**32 - 1


def enter(team_address: int, thread: int, stages: int, stage_count: int) -> None:
    """The entry point. Thread 0 runs the stages; any other helps until it has been idle for a while."""
    team = team_at(team_address, 0)
    if thread == 0:
        for index in range(stage_count):
            lead(team, stages + index * STAGE_BYTES)
        return
    idle = 0
    while idle < IDLE_YIELDS and not team.stopping:
        for _ in range(SPINS):
            cursor = load_acquire(team.cursors + thread * SHARE_BYTES)
            if cursor & LOW_HALF < cursor >> 32:
                work(team, thread)
                idle = 0
                break
            pause()
        else:
            call(team.yield_cpu, (0,))
            idle += 1 - team.working


@native
def lead(team: Any, stage_address: int) -> None:
    stage, tasks = stage_at(stage_address, 0), 0
    for index in range(stage.job_count):
        job = job_at(stage.jobs, index)
        count = call(job.count, (job.job, team.threads))
        if job.tasks != count:  # an idle write would take the line from the other threads' caches
            job.tasks = count
        tasks += count
    if tasks == 1:
        run_stage_task(stage, 0, 0)
        return

    team.stage = stage_address
    store_release(team.done, 0)
    for thread in range(team.threads):
        first, stop = share_start(tasks, team.threads, thread), share_start(tasks, team.threads, thread + 1)
        store_release(team.cursors + thread * SHARE_BYTES, stop << 32 | first)
    work(team, 0)
    spins = 0
    while load_acquire(team.done) < tasks:
        pause()
        spins += 1
        if spins % SPINS == 0:
            call(team.yield_cpu, (0,))


@native
def work(team: Any, thread: int) -> None:
    for distance in range(team.threads):
        address = team.cursors + (thread + distance) % team.threads * SHARE_BYTES
        finished = 0
        cursor = load_acquire(address)
        while cursor & LOW_HALF < cursor >> 32:
            claim = 1 + ((cursor >> 32) - (cursor & LOW_HALF)) // CLAIMED_SHARE
            cursor = fetch_add(address, claim)
            for task in range(cursor & LOW_HALF, min((cursor & LOW_HALF) + claim, cursor >> 32)):
                # The stage cannot end while this task is held, so only now is it safe to look at.
                run_stage_task(stage_at(team.stage, 0), task, thread)
                finished += 1
            cursor += claim
        if finished:
            fetch_add(team.done, finished)


@native
def run_stage_task(stage: Any, task: int, thread: int) -> None:
    index = 0
    while task >= job_at(stage.jobs, index).tasks:
        task -= job_at(stage.jobs, index).tasks
        index += 1
    job = job_at(stage.jobs, index)
    call(job.run, (job.job, task, job.tasks, thread))


@native
def share_start(count: int, shares: int, share: int) -> int:
    """Split `count` evenly. The remainder goes one each to the first shares."""
    return share * (count // shares) + min(share, count % shares)
