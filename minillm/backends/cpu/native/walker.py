"""What the team's threads run. Numba compiles this.

The leader deals each stage's tasks out as one range a thread. A thread works through its own range, which keeps its
reads in one stream, and then helps with the others'. A stage ends when its tasks are done, not when every thread has
arrived, so a thread that the system has put aside delays nobody unless it holds a task.

A thread with nothing to do prefetches the weights that it will be dealt next, so that the memory stays busy through
one-task stages and between steps.
"""

from typing import Any

from numba import njit

from minillm.backends.cpu.native.intrinsics import call, fetch_add, load_acquire, pause, records_of, store_release
from minillm.backends.cpu.native.stages import (
    ALARM,
    ASLEEP,
    CURSOR,
    FINISHED,
    MEMBER_BYTES,
    ROUNDS,
    STAGE,
    Job,
    Stage,
    TeamState,
)

# No allocation and no exceptions, so the object code needs neither Numba nor Python.
native = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)
team_at, stage_at, job_at = (records_of(record.dtype()) for record in (TeamState, Stage, Job))
STAGE_BYTES = Stage.dtype().itemsize
SPINS = 400  # before each yield: 5 to 20 microseconds
IDLE_YIELDS = 200  # between steps, before a worker goes to sleep
PREFETCHED_STAGES = 16  # at most, in one wait: a few megabytes of a small model, which the caches can hold
MOST_PIECES = 4096  # likewise, of a kilobyte each
CLAIMED_SHARE = 5  # a claim waits for the thread's stores, so it takes a fifth of the range's remaining tasks at once
# A cursor is one word: the end of a thread's range in the high half, and its next task in the low half.
LOW_HALF = 2**32 - 1


def enter(team_address: int, thread: int, stages: int, stage_count: int) -> None:
    """The entry point. Thread 0 wakes the others and runs the stages; any other helps until the team stops."""
    team = team_at(team_address, 0)
    if thread:
        follow(team, thread)
        return
    for member in range(team.members, team.members + team.threads * MEMBER_BYTES, MEMBER_BYTES):
        if load_acquire(member + ASLEEP):
            fetch_add(member + ASLEEP, -1)
            call(team.release, (load_acquire(member + ALARM),))
    finished = all_finished(team)
    for index in range(stage_count):
        finished = lead(team, stages + index * STAGE_BYTES, finished)


@native
def lead(team: Any, stage_address: int, finished: int) -> int:
    """`finished` counts the tasks of all earlier stages."""
    stage, tasks = stage_at(stage_address, 0), 0
    for index in range(stage.job_count):
        job = job_at(stage.jobs, index)
        count = call(job.count, (job.job, team.threads))
        if job.tasks != count:  # an idle write would take the line from the other threads' caches
            job.tasks = count
        tasks += count
    if tasks == 1:
        run_stage_task(stage, 0, 0)
        return finished

    dealt = min(tasks, team.threads)
    for thread in range(dealt - 1, -1, -1):
        member = team.members + thread * MEMBER_BYTES
        store_release(member + STAGE, stage_address)
        first, stop = share_start(tasks, team.threads, thread), share_start(tasks, team.threads, thread + 1)
        store_release(member + CURSOR, stop << 32 | first)
    for thread in range(dealt):  # only the leader looks at every range, in case its thread is absent
        work(team, 0, thread)
    spins = 0
    while all_finished(team) < finished + tasks:
        pause()
        spins += 1
        if spins % SPINS == 0:
            call(team.yield_cpu, (0,))
    return finished + tasks


@native
def all_finished(team: Any) -> int:
    total = 0
    for thread in range(team.threads):
        total += load_acquire(team.members + thread * MEMBER_BYTES + FINISHED)
    return total


@native
def follow(team: Any, thread: int) -> None:
    member, spins, idle = team.members + thread * MEMBER_BYTES, 0, 0
    while not team.stopping:
        if has_tasks(member):
            store_release(member + ROUNDS, load_acquire(member + ROUNDS) + 1)
            upcoming, distance = work(team, thread, thread), 1
            while distance < team.threads:  # a few others, near and far
                work(team, thread, (thread + distance) % team.threads)
                distance *= 2
            if upcoming:
                prefetch_until_dealt(team, thread, upcoming)
            store_release(member + ROUNDS, load_acquire(member + ROUNDS) + 1)
            spins = idle = 0
        pause()
        spins += 1
        if spins % SPINS == 0:
            call(team.yield_cpu, (0,))
            idle += 1 - team.working
        if idle == IDLE_YIELDS:
            fetch_add(member + ASLEEP, 1)
            if not team.stopping:
                call(team.acquire, (load_acquire(member + ALARM), 1))
            idle = 0


@native
def has_tasks(member: int) -> bool:
    cursor = load_acquire(member + CURSOR)
    return cursor & LOW_HALF < cursor >> 32


@native
def work(team: Any, thread: int, owner: int) -> int:
    """On the owner's range, until it is all claimed. Returns the next stage that reads weights, or 0."""
    member, finished, upcoming = team.members + owner * MEMBER_BYTES, 0, 0
    cursor = load_acquire(member + CURSOR)
    while cursor & LOW_HALF < cursor >> 32:
        claim = 1 + ((cursor >> 32) - (cursor & LOW_HALF)) // CLAIMED_SHARE
        cursor = fetch_add(member + CURSOR, claim)
        for task in range(cursor & LOW_HALF, min((cursor & LOW_HALF) + claim, cursor >> 32)):
            # The stage cannot end while this task is held, so only now is it safe to look at.
            run_stage_task(stage_at(load_acquire(member + STAGE), 0), task, thread)
            finished += 1
        cursor += claim
    if finished:
        stage = load_acquire(member + STAGE)
        upcoming = stage + stage_at(stage, 0).upcoming if stage_at(stage, 0).upcoming else 0
        own = team.members + thread * MEMBER_BYTES + FINISHED
        store_release(own, load_acquire(own) + finished)
    return upcoming


@native
def prefetch_until_dealt(team: Any, thread: int, stage_address: int) -> None:
    member, pieces = team.members + thread * MEMBER_BYTES, 0
    for _ in range(PREFETCHED_STAGES):
        stage, tasks = stage_at(stage_address, 0), 0
        for index in range(stage.job_count):
            tasks += job_at(stage.jobs, index).tasks
        first, stop = share_start(tasks, team.threads, thread), share_start(tasks, team.threads, thread + 1)
        for index in range(stage.job_count):
            job = job_at(stage.jobs, index)
            for task in range(max(first, 0), min(stop, job.tasks) if job.prefetch else 0):
                piece = 0
                while call(job.prefetch, (job.job, task, piece)):
                    piece, pieces = piece + 1, pieces + 1
                    if has_tasks(member) or pieces > MOST_PIECES:
                        return
            first, stop = first - job.tasks, stop - job.tasks
        stage_address += stage.upcoming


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
