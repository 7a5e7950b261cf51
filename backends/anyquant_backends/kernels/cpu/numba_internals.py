"""Everything that uses Numba's private names.

If Numba moves one of them, importing this module fails, and the reference runs with a warning.
"""

import glob
import hashlib
import pickle
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core.caching import FunctionCache, _cache_log
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Flags, compile_extra
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.core.serialize import dumps
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from anyquant_backends.kernels.disk_cache import read_checked, warn_uncached, write_checked

ANY_ARGUMENTS = ((types.VarArg(types.Any),),)


def has_feature(name: str) -> bool:
    """Return whether the processor that kernels are compiled for has this extension."""
    return f"+{name}" in _features()


def _target() -> tuple[str, str, str]:
    """Return the triple, the processor and the features that Numba gives to LLVM."""
    triple, processor, features = cpu_target.target_context.codegen().magic_tuple()
    return triple, processor, features


@cache
def _features() -> list[str]:
    """LLVM does not list the dot product of an Arm processor, and on macOS it lists nothing."""
    triple, _, listed = _target()
    features = listed.split(",") if listed else []
    if not triple.startswith(("aarch64", "arm64")):
        return features
    simd = np.show_config(mode="dicts").get("SIMD Extensions", {})
    has_dot = "ASIMDDP" in [*simd.get("baseline", ()), *simd.get("found", ())]
    is_chosen = numba.core.config.CPU_FEATURES is not None
    return [*features, "+neon", *(["+dotprod"] if has_dot and not is_chosen else [])]


def declare(
    function: Callable[..., Any],
    signature_for: Callable[[Any], Any],
    lower: Callable[..., Any],
    patterns: Iterable[tuple[Any, ...]] = ANY_ARGUMENTS,
) -> None:
    """Let kernels call ``function`` on the argument types for which there is a signature."""

    class Typing(AbstractTemplate):  # type: ignore[misc]
        key = function

        def generic(self, kinds: Any, keywords: Any) -> Any:
            return None if keywords else signature_for(kinds)

    infer_global(function, types.Function(Typing))
    for pattern in patterns:
        lower_builtin(function, *pattern)(lower)


class _Unoptimized(JITCodeLibrary):  # type: ignore[misc]
    """Skips two of Numba's steps. If Numba renames them, compiling only becomes slower."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


@cache
def compile_for_inlining(function: Callable[..., Any], kinds: tuple[Any, ...]) -> Any:
    """Compile a function only as far as unoptimized LLVM IR.

    Numba would optimize it and generate its machine code, and then do both again after inlining it.
    Skipping that halves the time of a kernel's first call.
    """
    flags, context = Flags(), cpu_target.target_context
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.forceinline = True
    flags.error_model, flags.nrt = "numpy", False
    library = _Unoptimized(context.codegen(), function.__name__)
    return compile_extra(
        cpu_target.typing_context, context, function, kinds, None, flags, {}, library
    )


def compile_module(module: Any, name: str) -> tuple[int, Any]:
    """Return the address of an LLVM module's function, and the library that owns its code."""
    if has_feature("dotprod"):
        # LLVM may not know this processor. llvmlite's own ``add`` refuses attributes with values.
        set.add(module.get_global(name).attributes, f'"target-features"="{",".join(_features())}"')
    with global_compiler_lock:
        library = cpu_target.target_context.codegen().create_library(name)
        blank = library.create_ir_module(name)
        module.triple, module.data_layout = blank.triple, blank.data_layout
        library.add_ir_module(module)
        library.finalize()
        return library.get_pointer_to_function(name), library


def give_type(kind: type, numba_type: Callable[[Any], Any]) -> None:
    """Have Numba ask ``numba_type`` for the type of an instance, instead of inferring it."""
    kind._numba_type_ = property(numba_type)  # type: ignore[attr-defined]


def cached_dispatcher(function: Callable[..., Any]) -> Any:
    # Kernels allocate nothing, so they do without Numba's reference counting.
    options = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
    dispatcher = numba.njit(nogil=True, **options)(function)
    try:
        dispatcher._cache = _KernelCache(function)
    except (RuntimeError, OSError):
        warn_uncached("no folder for them can be written", "NUMBA_CACHE_DIR")
    return dispatcher


class _KernelCache(FunctionCache):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        origin = repr((numba.__version__, self._impl.locator.get_source_stamp())).encode()
        self._cache_file = _CheckedFiles(Path(self.cache_path), self._impl.filename_base, origin)

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Skip Numba's import of all its built-in functions, which only compiling needs."""
        rtsys.initialize(context)
        return self._load_overload(signature, context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except OSError as error:
            warn_uncached(f"{self.cache_path}: {error.strerror or error}", "NUMBA_CACHE_DIR")


class _CheckedFiles:
    """Keeps each signature's code in a file of its own.

    Numba would run damaged machine code. It also numbers its files through a shared index, so two
    processes that save at once can end up with each other's code.
    """

    def __init__(self, folder: Path, stem: str, origin: bytes) -> None:
        self._folder, self._stem, self._origin = folder, stem, origin

    def load(self, key: Any) -> Any:
        path = self._path(key)
        if (payload := read_checked(path, self._origin)) is None:
            return None
        try:
            saved_key, data = pickle.loads(payload)
        except (ImportError, AttributeError):  # The signature names a class that has moved.
            return None
        if saved_key != key:
            return None
        _cache_log("[cache] data loaded from %r", str(path))
        return data

    def save(self, key: Any, data: Any) -> None:
        write_checked(path := self._path(key), dumps((key, data)), self._origin)
        _cache_log("[cache] data saved to %r", str(path))

    def flush(self) -> None:
        for path in self._folder.glob(f"{glob.escape(self._stem)}.*.nbc"):
            path.unlink(missing_ok=True)

    def _path(self, key: Any) -> Path:
        digest = hashlib.sha256(repr(key).encode()).hexdigest()[:16]
        return self._folder / f"{self._stem}.{digest}.nbc"
