"""Host callbacks and custom calls, always in a process that did not compile them."""

import shutil
import subprocess

import jax
import numpy as np
import pytest
from checks import farmed, x


def test_callbacks_fire_here_on_our_objects(box):
    box.script("""
        from jax.experimental import io_callback
        events, TOTAL, GAIN = [], 0, 1
        class Counter:
            count = 0
            def tick(self, value):
                self.count += 1
                return np.int32(self.count)
        def tally():
            calls = 0
            def f(a):
                def note(value):
                    nonlocal calls
                    global TOTAL
                    calls, TOTAL = calls + 1, TOTAL + float(value)
                jax.debug.callback(note, a[0])
                return a
            return f, lambda: calls
        def ordered(a):
            for i in range(3):
                jax.debug.callback(events.append, a[i], ordered=True)
                jax.debug.print("item {}", a[i], ordered=True)
            return a
        counter, (noting, calls), log = Counter(), tally(), open("log", "w")
        functions = cf.compile_all([
            noting,
            ordered,
            lambda a: io_callback(counter.tick, np.int32(0), a, ordered=True),
            lambda a: jax.pure_callback(lambda v: v * GAIN, x, a),
            lambda a: jax.pure_callback(lambda v: v + GAIN, x, a),
            lambda a: jax.debug.callback(lambda v: print(v, file=log), a[0]),
        ], (x,))
        GAIN = 10
        answers = [jax.block_until_ready([function(x) for function in functions]) for _ in range(2)][1]
        jax.effects_barrier()
        log.close()
        assert (calls(), TOTAL, counter.count, open("log").read()) == (2, 2, 2, "1.0\\n1.0\\n")
        assert (list(map(float, events)), answers[2], answers[3][0], answers[4][0]) == ([1, 2, 3] * 2, 2, 10, 11)
        for function in functions:
            farmed(function)
            went(function, *sys.argv[1:])
    """)
    for expected in ["worker", "retraced"], ["cached"]:
        assert box.run(*expected).stdout == "item 1.0\nitem 2.0\nitem 3.0\n" * 2


def test_a_callback_that_cannot_come_back_is_compiled_here(box):
    box.script("""
        def f(a):
            numbers = (np.float32(n) for n in range(9))
            return jax.pure_callback(lambda: next(numbers), np.float32(0))
        function = cf.compile_all(f, (x,))
        assert routes(function) == ["local"] and "cannot come back" in function.reports[0].reason
        assert [float(function(x)) for _ in range(2)] == [0, 1]
    """).run()


def test_linear_algebra_and_sparse_products(box):
    box.script("""
        def product(m):
            from jax.experimental import sparse
            return sparse.BCSR.fromdense(m, nse=9) @ m
        linalg, m = jax.scipy.linalg, np.diag(x) + 0.25
        cases = [product, jnp.linalg.inv, linalg.cholesky, linalg.svd, linalg.eigh, linalg.qr, linalg.expm]
        first, *rest = cases[::int(sys.argv[2])]
        functions = [cf.compile_all(first, (m,))]
        functions[0](m).block_until_ready()
        functions += cf.compile_all(rest, (m,))
        answers = [function(m) for function in functions]
        for function, case, answer in zip(functions, [first, *rest], answers):
            went(function, sys.argv[1])
            identical(answer, jax.jit(case)(m))
    """)
    box.run("worker", 1), box.run("cached", 1)


HANDLER = """
#include "xla/ffi/api/ffi.h"
namespace ffi = xla::ffi;
static ffi::Error Triple(ffi::Buffer<ffi::F32> in, ffi::ResultBuffer<ffi::F32> out) {
  for (size_t i = 0; i < in.element_count(); ++i) out->typed_data()[i] = 3 * in.typed_data()[i];
  return ffi::Error::Success();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(triple, Triple, ffi::Ffi::Bind().Arg<ffi::Buffer<ffi::F32>>().Ret<ffi::Buffer<ffi::F32>>());
"""
BINDING = """
import ctypes, functools, jax
@functools.cache
def register():
    jax.ffi.register_ffi_target(__name__, jax.ffi.pycapsule(ctypes.CDLL("./triple.so").triple))
def triple(a):
    register()
    return jax.ffi.ffi_call(__name__, jax.ShapeDtypeStruct(a.shape, a.dtype))(a)
"""


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_third_party_ffi_targets(box):
    source = box.write("triple.cc", HANDLER)
    flags = ["-std=c++17", "-shared", "-fPIC", "-w", "-I", jax.ffi.include_dir()]
    subprocess.run(["c++", *flags, source, "-o", box.home / "triple.so"], check=True)
    box.write("site-packages/on_import.py", BINDING + "register()")
    box.write("site-packages/on_use.py", BINDING)
    box.write("mine.py", BINDING.replace("    register()\n", "") + "register()")
    box.script("""
        sys.path.append("site-packages")
        import mine, on_use
        def imported_late(a):
            import on_import
            return on_import.triple(a)
        late, lazy, own = cf.compile_all([imported_late, on_use.triple, mine.triple], (x,))
        assert [function(x).tolist() for function in (late, lazy, own)] == [[3, 6, 9]] * 3
        print(*routes(late), *routes(lazy), *routes(own))
    """)
    assert box.run().stdout == "worker local local\n"
    assert box.run().stdout == "cached retraced retraced\n"


def test_debug_print_uses_the_callers_print_options(farm, capfd):
    for precision, printed in (2, "[0.33 0.67 1.  ]"), (8, "[0.33333334 0.6666667  1.        ]"):
        with np.printoptions(precision=precision):
            function = farm.compile_all(lambda a: jax.debug.print("{}", a), (x,))
        farmed(function)
        function(x / 3), jax.effects_barrier()
        assert capfd.readouterr().out.strip() == printed
