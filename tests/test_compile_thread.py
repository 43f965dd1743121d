"""Ctrl-C and `fork` while a kernel compiles, and callers that cannot wait for another thread."""

import contextvars
import os
import threading

import pytest
from numba.core.compiler_lock import global_compiler_lock
from processes import start, succeed

from numbasoftmax.compile_thread import on_compile_thread

posix = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and signals")


@posix
def test_ctrl_c_and_fork_in_a_cold_process_with_the_jit_disabled(tmp_path):
    """One program, since a cold start takes seconds. Each device must compile in spite of all."""
    program = """
        import gc, signal, sys
        import llvmlite.binding as llvm
        from numbasoftmax.gpu.compiling import compiler
        from numbasoftmax.gpu.runtime.phantom import Phantom, programs

        signal.signal(signal.SIGINT, signal.default_int_handler)
        def interrupt(call, event):
            '''Press Ctrl-C when the function `event` first returns, on whichever thread.'''
            caught, landed = threading.Event(), []
            def watch(frame, kind, _):
                if kind == "return" and event(frame):
                    sys.setprofile(None)
                    threading.setprofile(None)
                    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                    landed.append(threading.current_thread() is threading.main_thread())
                    caught.wait(60)
            threading.setprofile(watch)
            try:
                call()
            except KeyboardInterrupt:
                caught.set()
            assert caught.is_set() and True not in landed
            gc.collect()

        def importing(name):
            return lambda frame: frame.f_globals.get("__name__", "").startswith(name)

        interrupt(check, importing("numbasoftmax.cpu.compiling"))
        interrupt(check, lambda frame: frame.f_code.co_name == "link_modules")
        if not os.fork():  # the compile is still going on
            signal.alarm(120)
            check()
            os._exit(0)
        assert os.wait()[1] == 0
        check()

        kernel = programs(ns.softmax, Phantom((64, 1)))[0].launches[0].kernel
        interrupt(lambda: compiler.to_cubin(kernel), importing("numba.cuda"))
        assert compiler.entry_point(compiler.to_cubin(kernel))
        assert numba.config.DISABLE_JIT
    """
    succeed(start(program, tmp_path, NUMBA_DISABLE_JIT="1"))


@posix
@pytest.mark.parametrize("holder", ["on_compile_thread", "global_compiler_lock"])
def test_fork_waits_for_a_compile_of_ours_or_of_the_users(tmp_path, holder):
    program = f"""
        import signal
        from numba.core.compiler_lock import global_compiler_lock
        from numbasoftmax.compile_thread import on_compile_thread

        inside, forking, finished = threading.Event(), threading.Event(), []
        os.register_at_fork(before=forking.set)
        def compile():
            inside.set()
            forking.wait()
            finished.append(True)

        threading.Thread(target={holder}(compile)).start()
        inside.wait()
        if not os.fork():
            signal.alarm(60)
            os._exit(on_compile_thread(global_compiler_lock(len))(finished) != 1)
        assert os.wait()[1] == 0
    """
    succeed(start(program, tmp_path))


def test_results_errors_and_context_variables_cross_over():
    variable = contextvars.ContextVar("variable")
    with pytest.raises(LookupError):
        on_compile_thread(variable.get)()
    variable.set(7)
    assert on_compile_thread(on_compile_thread(variable.get))() == 7
    assert on_compile_thread(threading.get_ident)() != threading.get_ident()


def test_a_caller_that_holds_numbas_lock_does_the_work_itself():
    with global_compiler_lock:
        assert on_compile_thread(threading.get_ident)() == threading.get_ident()


@posix
def test_fork_waits_for_a_thread_that_is_inside_llvm(tmp_path):
    """As one is while it frees a kernel, with no compiler's lock held."""
    program = """
        import signal, llvmlite.binding as llvm
        import numbasoftmax.cpu.compiling.internals

        inside, forking = threading.Event(), threading.Event()
        os.register_at_fork(before=forking.set)
        def linger():
            if not inside.is_set():
                inside.set()
                forking.wait()
                threading.Event().wait(0.2)

        llvm.ffi.register_lock_callback(linger, lambda: None)
        threading.Thread(target=llvm.get_process_triple).start()
        inside.wait()
        if not os.fork():
            signal.alarm(20)
            llvm.get_process_triple()
            os._exit(0)
        assert os.wait()[1] == 0
    """
    succeed(start(program, tmp_path))
