"""From Numba functions to one optimised LLVM module.

`njit` optimises every function that a kernel calls and makes machine code of it, again at each
level of inlining, and starts over for each variant. Here Numba types and lowers a function once.
What differs between kernels is declared `late` and defined when a kernel is linked. LLVM then runs
once, on the whole, and folds those definitions in.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.extending import lower_builtin

from ...compile_thread import on_compile_thread
from .float_mode import default_mode
from .internals import (
    AbstractTemplate,
    CodeLibrary,
    Compiler,
    CompilerBase,
    DefaultPassBuilder,
    Flags,
    compile_extra,
    cpu_target,
    free_pass_manager,
    global_compiler_lock,
    infer_global,
)
from .machine import Machine

# The result's type and `emit(context, builder, *values)`, or None when the types do not fit.
Resolved = tuple[Any, Callable[..., Any]] | None
I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
POINTER = I8.as_pointer()
# Those of Numba's passes that find nothing to do in our functions. They take a third of its time.
_UNNEEDED = {"with_lifting", "inline_closure_likes", "inline_inlinables", "inline_overloads"}
_UNNEEDED |= {"find_literally", "literal_unroll", "LiteralPropagation", "ir_legalization"}
_UNNEEDED |= {"reconstruct_ssa", "strip_phis", "nopython_supported_feature_validation"}
_resolvers: dict[Any, Callable[..., Resolved]] = {}


def meaning(key: Any, *arguments: Any) -> tuple[Any, Callable[..., Any]]:
    """What a call of `key` means, for the definition of another function."""
    resolved = _resolvers[key](*arguments)
    assert resolved
    return resolved


def define(key: Any, resolve: Callable[..., Resolved], *patterns: tuple[Any, ...]) -> None:
    """Let compiled code call `key`, with the meaning that `resolve(*argument types)` gives it."""

    def generic(_: Any, arguments: tuple[Any, ...], __: Any) -> Any:
        resolved = resolve(*arguments)
        return resolved and resolved[0](*arguments)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value = meaning(key, *signature.args)[1](context, builder, *values)
        return context.get_dummy_value() if signature.return_type == types.none else value

    _resolvers[key] = resolve
    members = {"key": staticmethod(key), "generic": generic, "prefer_literal": True}
    template = type(key.__name__, (AbstractTemplate,), members)
    infer_global(key, types.Function(template))
    for pattern in patterns or [(types.VarArg(types.Any),)]:
        lower_builtin(key, *pattern)(lower)


def primitive(resolve: Callable[..., Resolved]) -> Any:
    """A function written in LLVM IR. `resolve` takes the types of the arguments."""
    define(resolve, resolve)
    return resolve


def replacing(*fields: str) -> Any:
    """Make `f(record, *values)`, which is a named tuple with other values in these fields."""

    def resolve(record: Any, *_: Any) -> Resolved:
        def emit(_: Any, builder: Any, result: Any, *values: Any) -> Any:
            for field, value in zip(fields, values, strict=True):
                result = builder.insert_value(result, value, record.fields.index(field))
            return result

        return record, emit

    return primitive(resolve)


def inline(function: Callable[..., Any]) -> Any:
    """A Numba function, compiled for each set of argument types and inlined where it is called."""

    define(function, functools.partial(inlined, function))
    return function


def by_type(choose: Callable[..., Callable[..., Any]]) -> Any:
    """Like `inline`, for the Numba function that `choose(*argument types)` returns."""
    chosen = functools.cache(choose)
    define(choose, lambda *given: inlined(chosen(*given), *given))
    return choose


def inlined(function: Callable[..., Any], *given: Any) -> Resolved:
    """A call of a Numba function."""
    result = _lower(function, tuple(types.unliteral(kind) for kind in given))

    def emit(context: Any, builder: Any, *values: Any) -> Any:
        context.add_linking_libs([result.library])
        invoke = context.call_internal_no_propagate
        return invoke(builder, result.fndesc, result.signature, values)[1]

    return result.signature.return_type, emit


def call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    """Call a function of LLVM's, or of another module, by name."""
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def late(symbol: str, result: Any, definition: Callable[[Any], Resolved]) -> Resolved:
    """A call that means `definition(spec)` in the kernel that it is linked into."""

    def emit(context: Any, builder: Any, *values: Any) -> Any:
        instruction = call(builder, symbol, context.get_value_type(result), *values)
        context.active_code_library.wanted[symbol] = instruction.callee.ftype, result, definition
        return instruction

    return result, emit


class _Unoptimised(CodeLibrary):
    """Keeps a function's IR as Numba wrote it, and the libraries that it calls."""

    has_dynamic_globals = False

    def __init__(self, name: str) -> None:
        super().__init__(cpu_target.target_context.codegen(), name)
        self.callees: list[Any] = []
        self.wanted: dict[str, Any] = {}  # what it needs defined `late`

    def add_ir_module(self, module: Any) -> None:
        self.text = str(module)

    def add_linking_library(self, library: Any) -> None:
        self.callees.append(library)

    def get_llvm_str(self) -> str:
        return self.text

    def finalize(self, *_: Any) -> None:
        pass

    get_function = get_asm_str = finalize


class _Plain(CompilerBase):
    """For our own functions, in which a variable has one type and nothing is allocated."""

    def define_pipelines(self) -> list[Any]:
        pipeline = DefaultPassBuilder.define_nopython_pipeline(self.state)
        pipeline.passes = [each for each in pipeline.passes if each[0].name() not in _UNNEEDED]
        pipeline.finalize()
        return [pipeline]


@functools.lru_cache(maxsize=4096)  # a formula has a few functions, and the library a few hundred
def _lower(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    flags = Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.forceinline = flags.no_rewrites = True
    flags.error_model = "numpy"  # never fastmath, which assumes away NaN and inf
    contexts = cpu_target.typing_context, cpu_target.target_context
    library = _Unoptimised(function.__name__)
    ours = (function.__module__ or "").startswith(__name__.rsplit(".", 2)[0])
    pipeline = _Plain if ours else Compiler
    return compile_extra(*contexts, function, arguments, None, flags, {}, library, pipeline)


def _entry(result: Any, readable: int, machine: Machine) -> Any:
    """`entry(...)`, which C can call, around a function with Numba's calling convention."""
    context, library = cpu_target.target_context, _Unoptimised("entry")
    module = library.create_ir_module("entry")
    parameters = [context.get_value_type(kind) for kind in result.signature.args]
    returned = context.get_value_type(result.signature.return_type)
    entry = ir.Function(module, ir.FunctionType(returned, parameters), "entry")
    entry.attributes.add("nounwind")
    if readable:
        entry.args[0].add_attribute("noalias")
        entry.args[0].attributes.dereferenceable = readable
    builder = ir.IRBuilder(entry.append_basic_block())
    with default_mode(builder, machine.triple):
        invoke = context.call_internal_no_propagate
        _, value = invoke(builder, result.fndesc, result.signature, entry.args)
    builder.ret(value)
    library.add_ir_module(module)
    library.add_linking_library(result.library)
    return library


def _definitions(wanted: dict[str, Any], spec: Any) -> Any:
    context, library = cpu_target.target_context, _Unoptimised("late")
    module = library.create_ir_module("late")
    for symbol, (signature, result, definition) in wanted.items():
        function = cgutils.get_or_insert_function(module, signature, symbol)
        function.attributes.add("alwaysinline")
        builder, (kind, emit) = ir.IRBuilder(function.append_basic_block()), definition(spec)
        with context.push_code_library(library):
            value = emit(context, builder, *function.args)
        ignored = result == types.none
        builder.ret(
            context.get_dummy_value() if ignored else context.cast(builder, value, kind, result)
        )
    library.add_ir_module(module)
    return library


def _link(entry: Any, spec: Any) -> Any:
    context = llvm.create_context()  # the global one would keep each kernel's constants for ever
    module, libraries = llvm.parse_assembly("", context), [entry]
    weakref.finalize(module, id, context)  # it must outlive the module, even in a cycle of garbage
    wanted: dict[str, Any] = {}
    defined: set[str] = set()
    for library in libraries:  # the list grows
        module.link_in(llvm.parse_assembly(library.get_llvm_str(), context))
        libraries += {c: c for c in getattr(library, "callees", ()) if c not in libraries}
        wanted |= getattr(library, "wanted", {})
        if library is libraries[-1] and (
            missing := {s: wanted[s] for s in wanted if s not in defined}
        ):
            libraries.append(_definitions(missing, spec))
            defined.update(missing)
    return module


@contextlib.contextmanager
def _jit_enabled() -> Iterator[None]:
    """Kernels have no meaning as Python, and Numba defines some of what they call with `jit`."""
    config.reload_config()  # or the compiler would, and so undo this
    disabled, config.DISABLE_JIT = config.DISABLE_JIT, 0
    try:
        yield
    finally:
        config.DISABLE_JIT = disabled


@on_compile_thread
@global_compiler_lock
@_jit_enabled()
def build(
    function: Any, arguments: tuple[Any, ...], machine: Machine, spec: Any = None, readable: int = 0
) -> Any:
    """The optimised module of a function. Its first argument may point at `readable` constants."""
    entry = _entry(_lower(function, arguments), readable, machine)
    module, target = _link(entry, spec), machine.target()
    module.triple, module.data_layout = machine.triple, str(target.target_data)
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name != "entry":
            symbol.linkage = "internal"

    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    passes = llvm.create_pass_builder(target, tuning)
    manager = passes.getModulePassManager()
    manager.run(module, passes)
    free_pass_manager(manager)
    return module
