"""Finds instructions in sm_90 machine code that touch the registers of a matrix product that may still be running.

A `wgmma` (GMMA in the disassembly) runs on while later instructions do. Until a wait retires it, nothing else may use
its accumulators or overwrite an operand that it reads from registers. Some versions of ptxas break that rule
(triton-lang/triton#9433), which gives wrong numbers only on a real GPU.
"""

import re
from typing import NamedTuple

INSTRUCTION_BYTES = 16
LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@\S+\s+)?([A-Z][\w.]*)\s*([^;]*);")
REGISTER = re.compile(r"\bR(\d+)(\.64)?")
PREDICATE = re.compile(r"!?U?P[T\d]")
WRITES_NO_REGISTER = re.compile(r"ST|RED\b|LDGSTS|BAR|BRA|WARPSYNC|[DFHI]SETP|R2P|R2UR")
MOST_GROUPS = 8  # A wait leaves at most seven groups running, so older ones need not be told apart.


class Instruction(NamedTuple):
    conditional: bool
    name: str
    operands: list[str]


class Group(NamedTuple):
    """The registers held by products that were committed together."""

    accumulators: frozenset[int] = frozenset()
    operands: frozenset[int] = frozenset()

    def joined(self, other: "Group") -> "Group":
        return Group(self.accumulators | other.accumulators, self.operands | other.operands)


Running = tuple[Group, ...]  # Oldest first. The last is not committed yet.


def parse(sass: str) -> dict[int, Instruction]:
    return {
        int(address, 16): Instruction(bool(guard), name, [operand.strip() for operand in operands.split(",")])
        for address, guard, name, operands in LINE.findall(sass)
    }


def registers(operand: str, count: int = 1) -> frozenset[int]:
    """`count` registers from the one that the operand names. An address has its own size."""
    found: set[int] = set()
    for first, wide in REGISTER.findall(operand):
        size = (2 if wide else 1) if "[" in operand else count
        found.update(range(int(first), int(first) + size))
    return frozenset(found)


def data_registers(name: str) -> int:
    """How many registers the instruction's result fills, or the value that it stores."""
    base, *modifiers = name.split(".")
    if base in ("LDSM", "STSM"):
        return int(modifiers[-1]) if modifiers[-1] in ("2", "4") else 1
    if "128" in modifiers:
        return 4
    if base in ("F2F", "I2F"):
        return 2 if modifiers[:1] == ["F64"] else 1
    if base == "CS2R":
        return 1 if "32" in modifiers else 2
    return 2 if base in ("DADD", "DMUL", "DFMA") or {"64", "WIDE"} & set(modifiers) else 1


def written_and_read(instruction: Instruction) -> tuple[frozenset[int], frozenset[int]]:
    operands = [operand for operand in instruction.operands if not PREDICATE.fullmatch(operand)]
    size = data_registers(instruction.name)
    if WRITES_NO_REGISTER.match(instruction.name) or not operands:
        return frozenset(), frozenset().union(*(registers(operand, size) for operand in operands))
    return registers(operands[0], size), frozenset().union(*map(registers, operands[1:]))


def after(instruction: Instruction, running: Running) -> Running:
    if instruction.name.startswith("WARPGROUP.DEPBAR"):
        return running[-1 - int(instruction.operands[-1], 16) :]
    if shape := re.match(r"\wGMMA\.64x(\d+)x\d+(\.F16)?", instruction.name):
        accumulators = registers(instruction.operands[0], int(shape[1]) // (4 if shape[2] else 2))
        running = *running[:-1], running[-1].joined(Group(accumulators, registers(instruction.operands[1], 4)))
        if "gsb0" in instruction.operands:
            running = *running, Group()
        if len(running) > MOST_GROUPS + 1:
            running = running[0].joined(running[1]), *running[2:]
    return running


def next_addresses(address: int, instruction: Instruction) -> list[int]:
    following = address + INSTRUCTION_BYTES
    if instruction.name.startswith("BRA"):
        target = int(instruction.operands[-1].split()[-1], 16)
        return [target, following] if instruction.conditional or len(instruction.operands) > 1 else [target]
    if instruction.name.startswith(("EXIT", "RET")) and not instruction.conditional:
        return []
    return [following]


def scan(sass: str) -> list[str]:
    """The hazards on any path through the output of `cuobjdump -sass`."""
    code = parse(sass)
    if not any("GMMA" in instruction.name for instruction in code.values()):
        raise ValueError("the disassembly has no GMMA instruction, or not in a form that this scan can read")
    hazards: dict[int, str] = {}
    waiting: list[tuple[int, Running]] = [(0, (Group(),))]
    seen = set(waiting)
    while waiting:
        address, running = waiting.pop()
        instruction = code[address]
        if "GMMA" not in instruction.name and any(group.accumulators for group in running):
            written, read = written_and_read(instruction)
            if any(group.accumulators & (written | read) or group.operands & written for group in running):
                text = f"{instruction.name} {', '.join(instruction.operands)}"
                hazards[address] = f"{address:#x} `{text}` touches a register of a running wgmma"
        states = {(following, after(instruction, running)) for following in next_addresses(address, instruction)}
        waiting += states - seen
        seen |= states
    return [hazards[address] for address in sorted(hazards)]
