"""The decorators for functions that only kernels call.

Numba would optimize each such function and generate its machine code, and then do both again after
inlining it. Here they stay as unoptimized LLVM IR, which halves the time of a first call.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from numba import types
from numba.core import codegen, compiler
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

Function = TypeVar("Function", bound=Callable[..., Any])


def helper(function: Function) -> Function:
    """Declare a function that is inlined into kernels. They must pass its arguments by position."""
    return _declare(function, lambda _: function)


def by_record(**variants: Callable[..., Any]) -> Callable[..., Any]:
    """Return a helper that picks the variant named after its first argument's class or a base."""

    def dispatcher(*arguments: Any) -> Any:
        raise TypeError("this function can be called only from a compiled kernel")

    def variant(kinds: Any) -> Callable[..., Any]:
        names = (kind.__name__ for kind in kinds[0].instance_class.__mro__)
        return next(variants[name] for name in names if name in variants)

    return _declare(dispatcher, variant)


def _declare(name: Function, body_for: Callable[[Any], Callable[..., Any]]) -> Function:
    class _Typing(AbstractTemplate):  # type: ignore[misc]
        key = name

        def generic(self, kinds: Any, keywords: Any) -> Any:
            kinds = tuple(map(types.unliteral, kinds))
            return None if keywords else _compiled(body_for(kinds), kinds).signature

    @lower_builtin(name, types.VarArg(types.Any))  # type: ignore[untyped-decorator]
    def _lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        compiled = _compiled(body_for(signature.args), signature.args)
        context.add_linking_libs([compiled.library])
        return context.call_internal(builder, compiled.fndesc, signature, values)

    infer_global(name, types.Function(_Typing))
    return name


class _Unoptimized(codegen.JITCodeLibrary):  # type: ignore[misc]
    """Skips two of Numba's steps. If Numba renames them, compiling only becomes slower."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


@cache
def _compiled(function: Callable[..., Any], kinds: tuple[Any, ...]) -> Any:
    flags, context = compiler.Flags(), cpu_target.target_context
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.forceinline = True
    flags.error_model, flags.nrt = "numpy", False
    library = _Unoptimized(context.codegen(), function.__name__)
    return compiler.compile_extra(
        cpu_target.typing_context, context, function, kinds, None, flags, {}, library
    )
