"""Compiling a subroutine no further than its callers need.

numba optimises every function together with all that it calls, and makes machine code of that. So
a deep kernel is compiled once for each level, though only the top one is ever run.
"""

import gc
from typing import Any

import numba
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

# This leans on how numba finishes a function. Another release compiles as usual, until it is tried.
_KNOWN_RELEASE = (0, 68)


class _NoEngine:
    def set_env(self, name: str, environment: Any) -> None:
        """Do nothing: there is no machine code to point at the environment."""


class _LinkedOnly(JITCodeLibrary):
    """Code that is only tidied, until a kernel takes it in."""

    codegen = _NoEngine()

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            if not function.is_declaration:
                passes, builder = self._codegen._function_pass_manager(opt=1)
                passes.run(function, builder)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0


class _SubroutineCompiler(Compiler):
    def compile_extra(self, function: Any) -> Any:
        self.state.library = _LinkedOnly(self.state.targetctx.codegen(), function.__qualname__)
        # Compiling makes many objects, and each collection would walk all of PyMC's as well.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            return super().compile_extra(function)
        finally:
            if was_collecting:
                gc.enable()


def subroutine_options() -> dict[str, Any]:
    """Return numba's options for a function that only compiled code calls."""
    is_known = numba.version_info.short == _KNOWN_RELEASE
    return {"pipeline_class": _SubroutineCompiler} if is_known else {}
