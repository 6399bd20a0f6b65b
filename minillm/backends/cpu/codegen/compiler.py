"""From a kernel, which is a Python function that emits vector code, to an LLVM module."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from minillm.backends.cpu.codegen.flow import Pointer
from minillm.backends.cpu.codegen.isa.portable import Isa
from minillm.backends.cpu.codegen.records import RowArgument, from_word
from minillm.backends.cpu.codegen.vector import I64, Vector, constant, emitter


@cache
def declaration(function: Callable[..., Any]) -> dict[str, type]:
    code = function.__code__
    names = code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]
    return {name: function.__annotations__[name] for name in names}


@dataclass(frozen=True)
class Kernel:
    """`function(isa, *settings, **arguments)`: the settings are fixed when it is compiled, and the arguments are not.

    A direct kernel takes a word for each argument. Any other handles one token's row, and takes (table, row, part):
    the table has a RowArgument for each argument but `part`.
    """

    function: Callable[..., Any]
    settings: tuple[Any, ...] = ()
    direct: bool = False

    @property
    def name(self) -> str:
        return "_".join([self.function.__module__.rpartition(".")[2], self.function.__name__, *map(str, self.settings)])

    def module(self, isa: Isa) -> Any:
        fields = declaration(self.function)
        signature = ir.FunctionType(I64.llvm, [I64.llvm] * (len(fields) if self.direct else 3))
        function = ir.Function(ir.Module(), signature, self.name)
        function.attributes.add("nounwind")
        builder = ir.IRBuilder(function.append_basic_block())
        body = function.append_basic_block()
        builder.branch(body)  # the entry block is left to variables
        builder.position_at_end(body)
        emitter.set(builder)

        words = dict(zip(fields, (Vector(word, I64) for word in function.args), strict=False))
        if not self.direct:
            table, row, words["part"] = (Vector(word, I64) for word in function.args)
            for index, name in enumerate(name for name in fields if name != "part"):
                argument = RowArgument.read(Pointer.at(table), index)
                words[name] = argument.base + argument.stride * argument.by_row.word(row)
        result = self.function(isa, *self.settings, **{name: from_word(words[name], fields[name]) for name in fields})
        builder.ret((constant(0, I64) if result is None else result).value)

        # Kernels are already written as they should run. They need only their variables moved into registers.
        return simplified(parsed(str(function.module), isa), isa, "sroa")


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


def parsed(source: str, isa: Isa) -> Any:
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = target_machine(isa).triple, str(target_machine(isa).target_data)
    module.verify()
    return module


def simplified(module: Any, isa: Isa, llvm_pass: str) -> Any:
    passes = llvm.create_new_module_pass_manager()
    getattr(passes, f"add_{llvm_pass}_pass")()
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    passes.run(module, llvm.create_pass_builder(target_machine(isa), tuning))
    return module
