"""What only a new process shows: imports, the kernel cache, forks and a missing Numba."""

import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import anyquant as aq
from anyquant.extend import Deferral

DECODE = "import numpy as np, anyquant as aq; print(aq.decode(np.int8([3]), 'int8'))"


def run(code, **environment):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    variables = {name: value for name, value in {**os.environ, **environment}.items() if value}
    result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result


def test_importing_loads_no_heavy_library():
    loaded = run("import sys, anyquant; print(*sys.modules)").stdout.split()
    assert not {"numpy", "numba", "torch", "cupy", "typer", "rich", "huggingface_hub"} & set(loaded)


WITHOUT_KERNELS = """
    import sys, warnings
    {setup}
    warnings.simplefilter("always")
    import numpy as np, anyquant as aq
    x = np.float32([1, -7])
    print(aq.quantize(x, "int4").codes, aq.fake_quantize(x, "fp8"), aq.which_kernels(x, "int4"))
    for scheme in ("q4_0", "q4_k", "int4-h32", "trellis2"):
        aq.matmul(np.ones(256, np.float32), aq.quantize(np.ones((1, 256), np.float32), scheme))
"""


def test_without_numba_the_reference_runs_silently():
    result = run(WITHOUT_KERNELS.format(setup="sys.modules['numba'] = None"))
    assert (result.stdout, result.stderr) == ("[ 1 -7] [ 1. -7.] reference\n", "")


def test_with_a_broken_numba_the_reference_runs_with_one_warning(tmp_path):
    (tmp_path / "numba.py").write_text("raise ImportError('numba needs another NumPy')")
    result = run(WITHOUT_KERNELS.format(setup=f"sys.path.insert(0, {str(tmp_path)!r})"))
    assert result.stdout == "[ 1 -7] [ 1. -7.] reference\n"
    assert result.stderr.count("AnyquantWarning") == 1
    assert "numba needs another NumPy" in result.stderr


def test_a_read_only_install_caches_in_the_user_s_folder(tmp_path):
    # Permissions do not stop root, so the refusal is made where Numba asks.
    code = f"""
        import tempfile
        create = tempfile.TemporaryFile
        def refuse(*arguments, dir=None, **options):
            if dir and not dir.startswith({str(tmp_path)!r}):
                raise PermissionError(dir)
            return create(*arguments, dir=dir, **options)
        tempfile.TemporaryFile = refuse
        {DECODE}
    """
    environment = {"XDG_CACHE_HOME": str(tmp_path), "HOME": str(tmp_path), "NUMBA_CACHE_DIR": ""}
    first, second = (run(code, NUMBA_DEBUG_CACHE="1", **environment).stdout for _ in range(2))
    assert f"data saved to '{tmp_path}" in first
    assert "data loaded" in second
    assert "data saved" not in second

    nowhere = run(code, **{**environment, "XDG_CACHE_HOME": os.devnull, "HOME": os.devnull})
    assert nowhere.stdout == "[3.]\n"
    assert nowhere.stderr.count("set NUMBA_CACHE_DIR") == 1


def test_a_processor_without_vector_extensions_gives_the_same_bits(tmp_path):
    code = """
        import numpy as np, anyquant as aq
        x = np.linspace(-3, 5, 333).astype(np.float16)
        expected = aq.fake_quantize(x, "fp8-g50", backend="reference")
        print((aq.fake_quantize(x, "fp8-g50") == expected).all())
    """
    assert run(code, NUMBA_CPU_NAME="generic", NUMBA_CACHE_DIR=str(tmp_path)).stdout == "True\n"


def test_forked_workers_have_threads_of_their_own():
    result = run("""
        import multiprocessing, numpy as np, anyquant as aq
        aq.set_num_threads(2)
        x = np.linspace(-1, 2, 2**20, dtype=np.float32)
        def codes(_):
            return aq.quantize(x, "int4-g32").data.tobytes()
        expected = codes(0)
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(pool.map(codes, range(4)) == [expected] * 4)
    """)
    assert result.stdout == "True\n"


def test_a_missing_backend_says_how_to_install_it():
    result = run("""
        import sys
        sys.modules["torch"] = None
        import numpy as np, anyquant as aq
        try:
            aq.quantize(np.ones(2), "int8", backend="torch")
        except aq.BackendError as error:
            print(error)
        sys.argv[1:] = ["list"]
        from anyquant_plugins.models.cli import main
        main()
    """)
    error, *listed = result.stdout.splitlines()
    backend = next(line for line in listed if line.split()[0] == "torch")
    assert "`pip install torch`" in error
    assert "`pip install torch`" in backend


def test_the_command_says_when_it_compiles(tmp_path):
    code = f"""
        import sys, numpy as np, anyquant as aq
        from anyquant_plugins.models.cli import main
        q = aq.quantize(np.ones(4), "int8", backend="reference")
        aq.save(source := {str(tmp_path / "in.safetensors")!r}, {{"w": q}})
        sys.argv[1:] = ["dequantize", source, source + ".safetensors", "--force"]
        main()
    """
    first, second = (run(code, NUMBA_CACHE_DIR=str(tmp_path)).stderr for _ in range(2))
    assert (first.count("Compiling"), second.count("Compiling")) == (1, 0)


def test_cached_code_for_another_signature_is_never_run(tmp_path):
    code = """
        import numpy as np, anyquant as aq
        print(*aq.decode(np.int8([3]), "int8"), *aq.decode(np.uint8([0x38]), "fp8"))
    """
    assert run(code, NUMBA_CACHE_DIR=str(tmp_path)).stdout == "3.0 1.0\n"
    first, second = tmp_path.rglob("*decode*.nbc")
    first.write_bytes(second.read_bytes())
    assert run(code, NUMBA_CACHE_DIR=str(tmp_path)).stdout == "3.0 1.0\n"


SMALL_CALLS = """
    import hashlib, sys, numpy as np, anyquant as aq
    x, digest = np.linspace(-2, 3, 4096, dtype="f4").reshape(16, 256) ** 3, hashlib.sha256()
    for scheme in "int8 int4-asym-g64 fp8-row nf4 mxfp4 nvfp4 q4_0 q4_k int4-g64-h64".split():
        q = aq.quantize(x, scheme)
        digest.update(q.data.tobytes() + q.dequantize().tobytes() + repr(aq.error(x, q)).encode())
    print(digest.hexdigest(), *sys.modules)
"""


def test_small_calls_load_nothing_heavy_and_give_the_kernels_bits():
    digest, *loaded = run(SMALL_CALLS, ANYQUANT_COMPILE_AFTER="").stdout.split()
    heavy = {"numba", "ml_dtypes", "huggingface_hub", "anyquant_plugins.models.checkpoint.quantize"}
    heavy |= set() if np.__version__.startswith("2.0.") else {"array_api_compat.numpy"}
    assert not heavy & set(loaded)
    compiled_digest, *loaded = run(SMALL_CALLS).stdout.split()
    assert (compiled_digest, "numba" in loaded) == (digest, True)


@pytest.mark.parametrize(("size", "calls"), [(2**24, 1), (64, 300)])
def test_a_large_call_or_many_small_ones_load_the_kernels(size, calls):
    code = f"""
        import sys, numpy as np, anyquant as aq
        for _ in range({calls}):
            aq.quantize(np.ones({size}, "f4"), "int8-g64")
        print("numba" in sys.modules)
    """
    assert run(code, ANYQUANT_COMPILE_AFTER="").stdout == "True\n"


def test_a_limit_that_is_no_number_is_refused(monkeypatch):
    monkeypatch.setenv("ANYQUANT_COMPILE_AFTER", "soon")
    with pytest.raises(aq.OptionError, match="ANYQUANT_COMPILE_AFTER"):
        Deferral().is_over(1)


def test_cached_kernels_run_before_and_after_another_is_compiled(tmp_path):
    second = f"{DECODE}; print(aq.fake_quantize(np.float32([1, -7]), 'int4'))\n{DECODE}"
    run(DECODE, NUMBA_CACHE_DIR=str(tmp_path))
    assert run(second, NUMBA_CACHE_DIR=str(tmp_path)).stdout == "[3.]\n[ 1. -7.]\n[3.]\n"


def test_every_public_name_can_be_the_first_that_is_used():
    run("""
        import os, anyquant, anyquant.extend
        for module in (anyquant, anyquant.extend):
            assert set(module.__all__) <= set(dir(module))
            for name in set(module.__all__) - set(vars(module)):
                if os.fork() == 0:
                    os._exit(getattr(module, name, None) is None)
                assert os.wait()[1] == 0, name
    """)
