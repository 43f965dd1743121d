"""The CPU kernels under threads and `fork`, and their cache on disk."""

import ctypes
import os
import platform

import numpy as np
import pytest
from cases import arguments_for, assert_right, normal
from processes import start, succeed

import numbasoftmax as ns
from numbasoftmax import cpu
from numbasoftmax.cpu.runtime import launch, threads
from numbasoftmax.ops.dispatch import forget_plans


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """A cold cache, once two processes have filled it at the same time."""
    folder = tmp_path_factory.mktemp("cache")
    succeed(start("check()", folder), start("check()", folder))
    return folder


def test_a_later_process_compiles_nothing(cache):
    program = """
        from numbasoftmax.cpu.runtime import launch, pool
        launch.build = pool.build = None
        check()
    """
    succeed(start(program, cache))
    assert len(list(cache.iterdir())) == 2  # the kernel and the pool, with no drafts left over


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_starts_its_own_threads_even_during_a_call(cache):
    program = """
        def again():
            while True:
                ns.softmax(x)

        numba.set_num_threads(4)
        check()
        threading.Thread(target=again, daemon=True).start()
        for _ in range(5):
            if not os.fork():
                check()
                os._exit(helpers() != 3)
            assert os.wait()[1] == 0
    """
    succeed(start(program, cache))


def test_python_exits_cleanly_while_a_daemon_thread_is_in_a_kernel(cache):
    program = """
        large, started = np.tile(x, (100, 1)), threading.Event()
        def again():
            while True:
                ns.softmax(large)
                started.set()

        threading.Thread(target=again, daemon=True).start()
        started.wait()
    """
    succeed(start(program, cache))


@pytest.mark.parametrize("module", ["workqueue", "omppool", "tbbpool"])
def test_four_python_threads_under_each_threading_layer(cache, module):
    pytest.importorskip(f"numba.np.ufunc.{module}", exc_type=ImportError)
    layer = module.removesuffix("pool")
    program = f"""
        from concurrent.futures import ThreadPoolExecutor
        numba.set_num_threads(4)
        assert numba.threading_layer() == {layer!r}
        check()
        inputs = [x * k for k in range(1, 9)]
        expected = [ns.softmax(each) for each in inputs]
        with ThreadPoolExecutor(4) as threads:
            for k, result in enumerate(threads.map(ns.softmax, inputs * 25)):
                assert np.array_equal(result, expected[k % 8])
    """
    succeed(start(program, cache, NUMBA_THREADING_LAYER=layer))


def test_numbas_thread_count_is_respected(cache):
    program = """
        results = set()
        for count in range(1, 5):
            numba.set_num_threads(count)
            results.add(ns.softmax(x).tobytes())
            assert helpers() == count - 1
        assert len(results) == 1
    """
    succeed(start(program, cache))


def test_raising_the_thread_count_after_the_first_call(cache):
    program = """
        from numbasoftmax.cpu.runtime import pool
        x = np.tile(x, (11, 1))
        check()
        os.environ["NUMBA_NUM_THREADS"] = "128"
        numba.config.reload_config()
        check()
        assert helpers() == 127
        assert pool._pool.memory.size >= pool._TICKETS + 129 * pool.APART
    """
    succeed(start(program, cache, NUMBA_NUM_THREADS="2"))


@pytest.mark.parametrize(("numbas", "expected"), [(None, 0), ("3", 2)])
def test_omp_num_threads_is_obeyed_unless_numbas_is_set(cache, numbas, expected):
    program = f"check(); assert helpers() == {expected}"
    succeed(start(program, cache, OMP_NUM_THREADS="1", NUMBA_NUM_THREADS=numbas))


V1 = {"cpu/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/pod/job", {"pod/cpu.max": "50000 100000", "pod/job/cpu.max": "max 100000"}, 1),
        ("3:cpu,cpuacct:/docker/a", V1 | {"cpu/cpu.cfs_quota_us": "200000"}, 2),
        ("3:cpu,cpuacct:/", V1 | {"cpu/cpu.cfs_quota_us": "-1"}, 64),
    ],
)
def test_a_containers_quota_is_obeyed(monkeypatch, tmp_path, groups, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(threads, "ROOT", tmp_path)
    monkeypatch.setattr("numba.config.NUMBA_DEFAULT_NUM_THREADS", 64)
    for name in ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    assert threads._most.__wrapped__(64) == expected


@pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="sets x86's mode"
)
def test_the_callers_floating_point_mode_changes_no_bits_and_is_kept(cache):
    program = """
        import ctypes
        x = np.tile(np.linspace(0, -100, 100, dtype="float32"), (2000, 1))
        expected = ns.softmax(x).tobytes()
        libm, mode = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
        libm.fegetenv(mode)
        mode[7] = wanted = 0x1F80 | 0x8040 | 0x4000  # flush to zero, and round up
        libm.fesetenv(mode)
        assert all(ns.softmax(x).tobytes() == expected for _ in range(10))
        libm.fegetenv(mode)
        assert mode[7] & ~0x3F == wanted
    """
    succeed(start(program, cache))


def test_a_first_call_at_exit_when_no_thread_can_start(cache):
    program = """
        import atexit
        def refuse(thread):
            raise RuntimeError("can't create new thread at interpreter shutdown")

        atexit.register(os._exit, 1)
        atexit.register(lambda: check() or os._exit(0))
        threading.Thread.start = refuse  # as Python 3.12 does
    """
    succeed(start(program, cache))


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("softmax", (67, 2001), {}),
        ("softmax", (3, 70_001), {}),
        ("softmax", (9, 270_001), {}),
        ("softmax", (5000, 37), {"axis": 0}),
        ("sequence_softmax", (200_001,), {}),
    ],
)
def test_the_same_bits_with_any_number_of_threads(monkeypatch, name, shape, options):
    monkeypatch.setattr(launch.pool, "_pool", launch.pool._Pool())
    arguments, results = arguments_for(name, normal(shape), **options), []
    for count in (1, 2, 3, 7):
        monkeypatch.setattr(launch.pool, "thread_count", lambda count=count: count)
        results.append(getattr(ns, name)(**arguments))
    assert_right(name, arguments, results[0])
    assert all(np.array_equal(result, results[0]) for result in results)


def as_a_new_process(monkeypatch, folder):
    """Call softmax with no kernel in memory."""
    monkeypatch.setenv("NUMBASOFTMAX_CACHE_DIR", str(folder))
    forget_plans()
    launch.compiled.cache_clear()
    arguments = {"x": normal((3, 5))}
    assert_right("softmax", arguments, ns.softmax(**arguments))


def test_a_truncated_cache_file_is_built_again(monkeypatch, tmp_path):
    as_a_new_process(monkeypatch, tmp_path)
    (entry,) = tmp_path.iterdir()
    size = entry.stat().st_size
    os.truncate(entry, size // 2)
    as_a_new_process(monkeypatch, tmp_path)
    assert entry.stat().st_size > size // 2


def test_a_cache_that_cannot_be_written(monkeypatch, tmp_path):
    (tmp_path / "file").touch()  # stops root too, which a read-only folder would not
    as_a_new_process(monkeypatch, tmp_path / "file" / "cache")
    assert os.listdir(tmp_path) == ["file"]


def large_array(size=cpu.RECYCLED_FROM):
    return cpu.recycled(lambda size: np.empty(size, np.uint8), size)(size)


def test_a_large_result_is_an_ordinary_array_whose_memory_is_reused_once_it_is_free():
    first = large_array()
    assert type(first) is np.ndarray and first.flags.owndata and first.base is None
    first[:] = 7
    view, address = first[100:], first.ctypes.data
    del first
    second = large_array()
    second[:] = 0
    assert (view == 7).all()
    del view
    third = large_array()
    assert third.ctypes.data == address and (third[100:] == 7).all()
    third.resize(200, refcheck=False)
    assert (third[100:] == 7).all()
    assert np._core.multiarray.get_handler_name() == "default_allocator"


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="asks glibc what is allocated")
def test_one_block_at_the_most_is_kept():
    class Counts(ctypes.Structure):
        _fields_ = (("bytes", ctypes.c_size_t * 10),)

    def allocated():
        counts = ctypes.CFUNCTYPE(Counts)(("mallinfo2", ctypes.CDLL(None)))().bytes
        return counts[4] + counts[7]  # in blocks that are mapped, and on the heap

    large_array()
    before, size = allocated(), cpu.RECYCLED_UP_TO
    arrays = [large_array(size + extra) for extra in (0, 0, -1, 0, 1)]
    assert allocated() - before > 4.5 * size
    del arrays
    assert 0.5 * size < allocated() - before < 1.5 * size
    cpu.release_memory()
    assert allocated() - before < 0.5 * size


def test_a_large_softmax_reuses_the_last_ones_memory():
    y = ns.softmax(np.zeros((cpu.RECYCLED_FROM // 4096, 1024), np.float32))
    assert np._core.multiarray.get_handler_name(y) == "numbasoftmax"
    assert (y == 2**-10).all()
