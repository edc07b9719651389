"""Reads the hot loops out of compiled kernels, so that their cost can be seen without a GPU.

    python -m tests.cuda.sass [--target 90] [FILE]
    python -m tests.cuda.sass [--target 90] --triton KERNEL [CONSTANT=VALUE ...]

The first form reads the built module or a cubin. The second compiles a Triton kernel's variants.
"""

import argparse
import functools
import re
import tempfile
from collections import Counter
from dataclasses import dataclass
from importlib import metadata

from csrc.triton.build import compile_all
from csrc.triton.declaration import specializations
from tests.cuda.build import in_python, run_tool

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?\w+ )?(\w+)[^;]*?(?:0x([0-9a-f]+))?\s*;")
_INSTRUCTION_BYTES = 16
TENSOR_OPCODES = {"HMMA", "QMMA", "HGMMA", "QGMMA", "UTCHMMA", "UTCQMMA", "UTCOMMA", "OMMA"}
_RESOURCES = re.compile(r"Function (\w+):\s+REG:(\d+) STACK:(\d+)")
_ENUMS = {
    "Type": ("bf16", "fp16"),
    "Format": ("dense", "int8", "int4", "fp8", "fp4"),
    "Reading": ("strips", "streamed", "rows"),
}


@dataclass(frozen=True)
class Kernel:
    name: str  # This is the name under which it is launched.
    variant: tuple[str, ...]  # These are its template's arguments.
    registers: int
    stack_bytes: int
    loop: Counter  # It counts the opcodes of the loop that has the most products.
    opcodes: frozenset[str]  # These are the opcodes of the whole kernel.

    @property
    def instructions_per_product(self):
        return self.loop.total() / _products(self.loop)


def _products(loop):
    return sum(loop[opcode] for opcode in TENSOR_OPCODES)


@functools.cache
def built_module():
    """Returns the real module's path, or "". In this process the emulator may have replaced it."""
    script = (
        "import importlib.util as u; s = u.find_spec('appliance.ops._cuda'); s and print(s.origin)"
    )
    return in_python("-c", script).strip()


def _read_functions(path, *options):
    """Yields each function's symbol, and the fields of `Kernel` that follow the variant."""
    tools = metadata.distribution("nvidia-cuda-cuobjdump").locate_file("nvidia/cu13/bin")
    dump = ["env", f"NVDISASM_PATH={tools}", tools / "cuobjdump", *options, path]
    parts = re.split(r"Function : (\w+)", run_tool(*dump, "-sass"))
    bodies = dict(zip(parts[1::2], map(_INSTRUCTION.findall, parts[2::2]), strict=True))
    for symbol, registers, stack in _RESOURCES.findall(run_tool(*dump, "-res-usage")):
        opcodes = frozenset(opcode for _, opcode, _ in bodies[symbol])
        yield symbol, (int(registers), int(stack), _hot_loop(bodies[symbol]), opcodes)


def read_kernels(path, target):
    functions = _read_functions(path, f"-arch=sm_{target}")
    return [Kernel(*_demangle(name), *fields) for name, fields in functions if "_kernel" in name]


def read_triton_kernel(kernel, image):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(image)
        file.flush()
        [(_, fields)] = _read_functions(file.name)
    return Kernel(kernel.name, tuple(map(str, kernel.variant.values())), *fields)


def _demangle(symbol):
    name, arguments = re.search(r"(\w+)_kernel(?:<(.*)>)?\(", run_tool("c++filt", symbol)).groups()
    return name, tuple(
        _ENUMS[enum][int(value)] if enum else value
        for enum, value in re.findall(r"(?:\([^,]*::(\w+)\))?(\w+)(?:,|$)", arguments or "")
    )


def _hot_loop(body):
    """Counts the opcodes between a backward branch and its target, for the busiest such loop.

    Code that a forward branch skips is left out as rare, unless it multiplies or copies.
    """
    code = [(int(at, 16), opcode, last) for at, opcode, last in body]
    opcodes = {at: opcode for at, opcode, _ in code}
    branches = [(at, int(target, 16)) for at, opcode, target in code if opcode == "BRA" and target]

    def between(start, end):
        return range(start, end, _INSTRUCTION_BYTES)

    # Slow paths lie after the last exit, and their branches back are not loops.
    last_exit = max(at for at, opcode, _ in code if opcode == "EXIT")
    rare = set()
    for at, target in branches:
        skipped = between(at + _INSTRUCTION_BYTES, target)
        if {*TENSOR_OPCODES, "LDGSTS"}.isdisjoint(map(opcodes.get, skipped)):
            rare.update(skipped)
    loops = [
        Counter(opcodes[at] for at in between(start, end + 1) if at not in rare)
        for end, start in branches
        if start < end < last_exit
    ]
    return max(loops, key=lambda loop: (_products(loop), -loop.total()), default=Counter())


def _describe(kernel):
    line = f"{' '.join([kernel.name, *kernel.variant]):30} {kernel.registers:3} registers"
    if kernel.stack_bytes:
        line += f", {kernel.stack_bytes} bytes SPILLED"
    if _products(kernel.loop):
        most = " ".join(f"{count} {opcode}" for opcode, count in kernel.loop.most_common(12))
        line += f", {kernel.loop.total()} instructions in the loop"
        line += f", {kernel.instructions_per_product:.1f} for each product: {most}"
    return line


def _print_triton_kernels(target, name, *settings):
    kernels = [
        kernel
        for kernel in specializations(target)
        if kernel.name == name and set(settings) <= {f"{k}={v}" for k, v in kernel.variant.items()}
    ]
    for kernel, cubin in zip(kernels, compile_all(kernels), strict=True):
        read = read_triton_kernel(kernel, cubin.image)
        used = " ".join(sorted(read.opcodes & TENSOR_OPCODES))
        print(f"{_describe(read)}; {used}; {cubin.shared_bytes / 1024:.1f} KiB shared")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?")
    parser.add_argument("--target", type=int, default=90)
    parser.add_argument("--triton", nargs="+", metavar="WORD")
    options = parser.parse_args()
    if options.triton:
        _print_triton_kernels(options.target, *options.triton)
        return
    for kernel in read_kernels(options.file or built_module(), options.target):
        if _products(kernel.loop):
            print(_describe(kernel))


if __name__ == "__main__":
    main()
