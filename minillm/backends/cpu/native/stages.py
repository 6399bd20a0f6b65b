"""What the walker reads. A stage's jobs are independent, and each splits into tasks that any thread may take."""

from minillm.backends.cpu.codegen import Record
from minillm.backends.cpu.codegen.flow import Pointer
from minillm.backends.cpu.codegen.vector import Int

SHARE_BYTES = 128  # what threads write is this far apart, so that they never share a cache line


class Stage(Record):
    jobs: Pointer
    job_count: Int


class Job(Record):
    count: Pointer  # a direct kernel of (job, threads), which gives this step's number of tasks
    run: Pointer  # a direct kernel of (job, task, tasks, thread)
    job: Pointer  # the operation's own record
    tasks: Int  # the leader sets this at each step


class TeamState(Record):
    threads: Int
    cursors: Pointer
    done: Pointer
    yield_cpu: Pointer
    working: Int
    stopping: Int
    stage: Pointer
