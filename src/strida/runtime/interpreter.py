"""The native interpreter of `bytecode.py`'s code, which is written in the kernel language.

It knows nothing of Python. Its caller gives it a frame with the addresses of the arguments, a
thread pool, and one function through which it makes each `Request` of the host.
"""

import enum

from strida.kernel.lang.control import call_at, finish, forever, loop, otherwise, subroutine, when
from strida.kernel.lang.memory import Pointer, Variable, local_array
from strida.kernel.lang.types import ADDRESS, INT64, UINT8
from strida.kernel.lang.values import Expr, Index, as_expr, where
from strida.runtime import services, thread_pool
from strida.runtime.bytecode import MOST_BUFFERS, FrameWord, HeaderWord, LaunchWord, Opcode
from strida.runtime.services import words_at

POLL_NANOSECONDS = 50 * 10**6  # How long a loop runs before the host may interrupt it.


class Request(enum.IntEnum):
    COMPUTE = 0  # The operation has no kernel.
    POLL = 1  # Nothing is wrong, but the host may want to stop.
    BAD_DATA = 2  # The operation's kernel has refused its data.
    OUT_OF_MEMORY = 3  # For a kernel's scratch space.
    TOO_MANY_ITERATIONS = 4


class Answer(enum.IntEnum):
    GO_ON = 0
    STOP = 1
    START_AGAIN = 2  # Which is safe, since a program changes none of its inputs.


@subroutine
def run(code: Expr, frame: Expr, pool: Expr, host: Expr, context: Expr) -> Expr:
    """Returns GO_ON, or STOP if the host said so. It calls `Answer host(context, frame)`."""
    machine = _Machine(code, frame, pool, host, context)
    machine.start()
    with forever():
        machine.step()
    return as_expr(Answer.STOP)


class _Machine:
    def __init__(self, code: Expr, frame: Expr, pool: Expr, host: Expr, context: Expr) -> None:
        self.code, self.frame, self.pool = words_at(code), words_at(frame), thread_pool.in_use(pool)
        self.host, self.context = host, context
        self.position = Variable(int(HeaderWord.CODE))
        self.next_poll = Variable(0)  # A time, or 0 until a loop has first repeated.
        self.buffers = local_array(INT64.vector(MOST_BUFFERS))

    def start(self) -> None:
        self.frame[FrameWord.ZERO] = 0
        self._hold_workers(1)

    def step(self) -> None:
        handlers = {
            Opcode.LAUNCH: self._launch,
            Opcode.SET: self._set,
            Opcode.JUMP: self._jump,
            Opcode.JUMP_UNLESS: self._jump_unless,
            Opcode.JUMP_AT_COUNT: self._jump_at_count,
            Opcode.CHECK_COUNT: self._check_count,
            Opcode.REPEAT: self._repeat,
            Opcode.CALL_HOST: self._call_host,
            Opcode.RETURN: self._return,
        }
        words = self.code + self.position.get()
        opcode = words[0]
        for each, handler in handlers.items():
            with when(opcode == each):
                handler(words)

    def _skip(self, count: Index) -> None:
        self.position.set(self.position.get() + count)

    def _address(self, pair: Pointer) -> Expr:
        return self.frame[pair[0]] + pair[1]

    def _hold_workers(self, change: int) -> None:
        with when(self.code[HeaderWord.HOLDS_WORKERS] != 0):
            thread_pool.hold_workers(self.pool, change)

    def _ask(self, request: Index, operation: Index = 0) -> None:
        """The host may take long, so workers may sleep meanwhile."""
        self.frame[FrameWord.REQUEST], self.frame[FrameWord.OPERATION] = request, operation
        self._hold_workers(-1)
        answer = call_at(self.host, INT64, self.context, self.frame.address)
        with when(answer == Answer.STOP):
            finish(answer)
        self._hold_workers(1)
        with when(answer == Answer.START_AGAIN):
            self.position.set(HeaderWord.CODE)

    def _launch(self, words: Pointer) -> None:
        sizes, count = words[LaunchWord.SIZE_COUNT], words[LaunchWord.BUFFER_COUNT]
        self._skip(LaunchWord.SIZES + sizes + 2 * count)
        with when(words[LaunchWord.CHUNKS] > 0):  # Or else it is meant for other shapes.
            with loop(0, count) as n:
                self.buffers[n] = self._address(words + (LaunchWord.SIZES + sizes + 2 * n))
            status = thread_pool.run_launch(self.pool, words, self.buffers.address)
            with when(status != 0, likely=False):
                is_memory = status == thread_pool.OUT_OF_MEMORY
                request = where(is_memory, Request.OUT_OF_MEMORY, Request.BAD_DATA)
                self._ask(request, words[LaunchWord.OPERATION])

    def _set(self, words: Pointer) -> None:
        self.frame[words[1]] = self._address(words + 2)
        self._skip(4)

    def _jump(self, words: Pointer) -> None:
        self.position.set(words[1])

    def _jump_unless(self, words: Pointer) -> None:
        is_true = Pointer(self._address(words + 2).to(ADDRESS), UINT8).load() != 0
        self.position.set(where(is_true, self.position.get() + 4, words[1]))

    def _jump_at_count(self, words: Pointer) -> None:
        is_done = self.frame[words[2]] >= words[3]
        self.position.set(where(is_done, words[1], self.position.get() + 4))

    def _check_count(self, words: Pointer) -> None:
        self._skip(2)
        with when(self.frame[words[1]] >= self.code[HeaderWord.MOST_ITERATIONS], likely=False):
            self._ask(Request.TOO_MANY_ITERATIONS)

    def _repeat(self, words: Pointer) -> None:
        self._jump(words)
        now, due = services.nanoseconds(thread_pool.services_of(self.pool)), self.next_poll.get()
        with when(now >= due, likely=False):
            with when(due == 0):
                self.next_poll.set(now + POLL_NANOSECONDS)
            with otherwise():
                self.next_poll.set(0)  # The wait for the host does not count toward the next.
                self._ask(Request.POLL)

    def _call_host(self, words: Pointer) -> None:
        self._skip(2)
        self._ask(Request.COMPUTE, words[1])

    def _return(self, _: Pointer) -> None:
        self._hold_workers(-1)
        finish(Answer.GO_ON)
