"""What the walker reads. A stage's jobs are independent, and each splits into tasks that any thread may take."""

from minillm.backends.cpu.codegen import Record
from minillm.backends.cpu.codegen.flow import Pointer
from minillm.backends.cpu.codegen.vector import Int

SHARE_BYTES = 128  # what threads write is this far apart, so that they never share a cache line


class Stage(Record):
    jobs: Pointer
    job_count: Int
    upcoming: Int  # bytes from here to the next stage that reads weights, in this step or the next; 0 for none


class Job(Record):
    count: Pointer  # a direct kernel of (job, threads), which gives this step's number of tasks
    run: Pointer  # a direct kernel of (job, task, tasks, thread)
    prefetch: Pointer  # if it reads weights, a direct kernel of (job, task, piece), which says if more pieces follow
    job: Pointer  # the operation's own record
    tasks: Int  # the leader sets this at each step


class TeamState(Record):
    """Nothing here changes during a step."""

    threads: Int
    members: Pointer  # MEMBER_BYTES for each thread
    yield_cpu: Pointer
    acquire: Pointer  # CPython's functions for its locks, which need no GIL
    release: Pointer
    working: Int
    stopping: Int


# A member's words. The leader deals a range of tasks in the first line, and only the thread itself writes the second.
CURSOR, STAGE = 0, 8
# ROUNDS is odd while the thread may be reading a schedule.
FINISHED, ROUNDS, ASLEEP, ALARM = range(SHARE_BYTES, SHARE_BYTES + 32, 8)
MEMBER_BYTES = 2 * SHARE_BYTES
