import threading

import pytest

from strida.backends.cpu.codegen.objects import Batch, Job
from strida.backends.cpu.codegen.printer import print_module
from strida.backends.cpu.codegen.target import host
from strida.kernel.lang.control import define, loop
from strida.kernel.lang.memory import Variable
from strida.kernel.lang.types import INT64
from tests.support.kernels import python


def new_job(steps):
    def body(count):
        total = Variable(1)
        for step in range(steps):
            with loop(0, count) as n:
                total.set(total.get() * n + step)
        return total.get()

    return Job(print_module(define("f", [INT64], body), host()), host())


def compiled(threads):
    with Batch(threads) as batch:
        jobs = [new_job(steps) for steps in range(1, 9)]
        for job in jobs:
            batch.add(job)
        return [batch.result(job) for job in jobs]


def workers():
    return [thread for thread in threading.enumerate() if thread.name == "strida compiler"]


def test_the_code_does_not_depend_on_the_threads():
    assert compiled(1) == compiled(2) == compiled(8)
    assert not workers()


def test_the_caller_does_all_if_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    expected = compiled(1)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert compiled(4) == expected


def test_an_interrupt_drops_the_waiting_jobs_and_leaves_no_worker():
    jobs = [new_job(20) for _ in range(20)]
    with pytest.raises(KeyboardInterrupt), Batch(2) as batch:
        for job in jobs:
            batch.add(job)
        raise KeyboardInterrupt
    assert not workers()
    assert not all(job.done.is_set() for job in jobs)


@pytest.mark.slow
def test_a_process_may_fork_while_it_compiles_and_compile_as_it_ends(tmp_path):
    script = """
        import atexit, os, threading

        def check(n):
            x = np.ones((40, 40), "f4")
            f = sd.jit(lambda x: sd.sum(sd.max_pool((x @ x)[None, None], n), axis=-1))
            assert np.all(np.asarray(f(x)) == 40 * (40 // n))

        check(2)
        (thread := threading.Thread(target=lambda: [check(n) for n in range(3, 7)])).start()
        for n in range(7, 10):
            if not (child := os.fork()):
                check(n)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
        thread.join()
        atexit.register(lambda: print(check(10)))
    """
    assert python(script, STRIDA_CACHE_DIR=tmp_path, STRIDA_NUM_THREADS=4).stdout == "None\n"
