"""From kernels and loops to object code."""

from functools import cache
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from minillm.backends.cpu import records
from minillm.backends.cpu.isa.portable import Isa
from minillm.backends.cpu.kernels import Kernel
from minillm.backends.cpu.vector import F32, I32, I64, Float, Pointer, Vector, emitter

LOOPS = "loops"  # the name of the team's entry point


@cache
def target_machine(isa: Isa) -> Any:
    """A set of another architecture can be compiled too, to read its assembly."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    triple = llvm.get_process_triple()
    if not triple.replace("arm64", "aarch64").startswith(isa.triple):
        triple = f"{isa.triple}-unknown-linux-gnu"
    return llvm.Target.from_triple(triple).create_target_machine(cpu=isa.cpu, features=isa.features, opt=2, jit=True)


def kernel_module(isa: Isa, kernel: Kernel) -> Any:
    """Trace a kernel into an LLVM module with one function.

    A direct kernel takes an int64 for each argument. Any other takes (table of operands, row, part).
    """
    parameters = kernel.arguments
    signature = ir.FunctionType(ir.VoidType(), [I64.llvm] * (len(parameters) if kernel.direct else 3))
    function = ir.Function(ir.Module(), signature, kernel.name)
    function.attributes.add("nounwind")
    builder = ir.IRBuilder(function.append_basic_block())
    body = function.append_basic_block()
    builder.branch(body)  # the entry block is left to variables
    builder.position_at_end(body)
    emitter.set(builder)

    words = [Vector(argument, I64) for argument in function.args]
    if not kernel.direct:
        table, row, part = words
        words = [part if name == "part" else _operand(Pointer.at(table), i, row) for i, name in enumerate(parameters)]
    arguments = {name: _typed(word, parameters[name]) for name, word in zip(parameters, words, strict=True)}
    kernel.function(isa, *kernel.settings, **arguments)
    builder.ret_void()

    # Kernels are already written as they should run. They need only their variables moved into registers.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    module = _retargeted(str(function.module), isa)
    passes.run(module, _pass_builder(isa))
    return module


def _operand(table: Pointer, index: int, row: Vector) -> Vector:
    base, stride, rows = ((table + index * records.OPERAND.itemsize + field * I64.size).load(I64) for field in range(3))
    return base + stride * (Pointer.at(rows) + row * I64.size).load(I64)


def _typed(word: Vector, annotation: type) -> Vector | Pointer:
    if issubclass(annotation, Pointer):
        return annotation.at(word)
    return word.to(I32).view(F32) if annotation is Float else word


def loops_module(isa: Isa) -> Any:
    import numba

    from minillm.backends.cpu import loops

    llvm.initialize_native_asmparser()  # for the pause instruction
    compiled = numba.cfunc(numba.void(*[numba.int64] * 4), error_model="numpy")(loops.enter)
    module = _retargeted(compiled.inspect_llvm(), isa)
    # The cfunc's wrapper reports errors through Numba's runtime. None can arise, so the function inside is the entry.
    for value in (*module.functions, *module.global_variables):
        if value.name == compiled.native_name.removeprefix("cfunc."):
            value.name = LOOPS
        elif not value.is_declaration and not value.name.startswith("llvm."):
            value.linkage = "internal"
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, _pass_builder(isa))
    return module


def _retargeted(source: str, isa: Isa) -> Any:
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = target_machine(isa).triple, str(target_machine(isa).target_data)
    module.verify()
    return module


def _pass_builder(isa: Isa) -> Any:
    return llvm.create_pass_builder(target_machine(isa), llvm.create_pipeline_tuning_options(speed_level=2))
