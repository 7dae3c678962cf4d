"""Follows a value along a code object's stack to the instruction that takes it."""

import dis
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

_GIVES_NOTHING = ("STORE_", "POP_", "JUMP", "END_", "SET_ADD", "SET_UPDATE", "LIST_", "MAP_ADD", "DICT_", "DELETE_")
_LOADS_FROM_THE_STACK = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER", "LOAD_SPECIAL", "LOAD_FROM")
_IDLE = ("NOP", "NOT_TAKEN", "EXTENDED_ARG", "KW_NAMES", "RESUME", "PRECALL")
_ENDS = ("RETURN_", "RAISE_", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")


class Instruction(NamedTuple):
    """The same on every Python: fused pairs are split, and a call is one instruction."""

    op: str
    value: Any
    offset: int
    effect: int
    jump_effect: int | None = None


def _instructions(code: CodeType) -> Iterator[Instruction]:
    pending: tuple[int, int] | None = None  # The offset and the effect of a PRECALL.
    for found in dis.get_instructions(code):
        op, value, effect = found.opname, found.argval, dis.stack_effect(found.opcode, found.arg, jump=False)
        if op.count("FAST") == 2:
            for is_store, name in zip((op.startswith("STORE"), op.endswith("STORE_FAST")), value, strict=True):
                yield Instruction("STORE_FAST" if is_store else "LOAD_FAST", name, found.offset, -1 if is_store else 1)
        elif op == "PRECALL":
            pending = found.offset, effect
        elif op == "KW_NAMES":
            yield Instruction(op, code.co_consts[found.arg or 0], found.offset, 0)
        else:
            jump = dis.stack_effect(found.opcode, found.arg, jump=True) if found.opcode in dis.hasjrel else None
            offset, earlier = pending or (found.offset, 0)
            yield Instruction("BINARY_SUBSCR" if found.argrepr == "[]" else op, value, offset, effect + earlier, jump)
            pending = None


class Flow:
    """Instructions go by their places in `steps`."""

    def __init__(self, code: CodeType) -> None:
        self.code, self.steps = code, list(_instructions(code))
        # The depth of the stack before each instruction. Only differences along a path mean anything.
        self._depths: dict[int, int] = {}
        places = {step.offset: at for at, step in reversed(list(enumerate(self.steps)))}
        self._joins = {places[step.value] for step in self.steps if step.jump_effect is not None}
        waiting = [(at, 0) for at in reversed(range(len(self.steps)))]
        while waiting:
            at, depth = waiting.pop()
            if at < len(self.steps) and at not in self._depths:
                step, self._depths[at] = self.steps[at], depth
                if step.jump_effect is not None:
                    waiting.append((places[step.value], depth + step.jump_effect))
                if not step.op.startswith(_ENDS):
                    waiting.append((at + 1, depth + step.effect))

    def _depth_after(self, at: int) -> int:
        return self._depths[at] + self.steps[at].effect

    def taker(self, at: int) -> int | None:
        """The instruction that takes what this one leaves on top of the stack. None if that is not clear."""
        slot = self._depth_after(at)
        for later in range(at + 1, len(self.steps)):
            op, value, before = self.steps[later].op, self.steps[later].value, self._depths[later]
            if op == "SWAP":
                slot = {before: before + 1 - value, before + 1 - value: before}.get(slot, slot)
            elif op == "COPY":
                if before + 1 - value == slot:
                    return None
            elif op.startswith(_GIVES_NOTHING):
                if self._depth_after(later) < slot:
                    return later
            elif not self._takes_nothing(later) and (self._depth_after(later) <= slot or before == slot):
                return later
        return None

    def givers(self, at: int, count: int) -> list[int | None]:
        """The instructions that leave the top values that this one finds, lowest first. None where branches join."""
        return [self._giver(at, self._depths[at] - below) for below in reversed(range(count))]

    def _giver(self, at: int, slot: int) -> int | None:
        for earlier in reversed(range(at)):
            op, value, top = self.steps[earlier].op, self.steps[earlier].value, self._depth_after(earlier)
            if earlier + 1 in self._joins and top == slot and not op.startswith(_GIVES_NOTHING):
                return None
            if op == "SWAP":
                slot = {top: top + 1 - value, top + 1 - value: top}.get(slot, slot)
            elif op == "COPY" and top == slot:
                slot -= value
            elif top <= slot and op not in _IDLE and not op.startswith(_GIVES_NOTHING):
                return earlier
        return None

    def start_of(self, at: int) -> int:
        """The offset at which an instruction starts, with the prefixes that a large argument needs."""
        return self.start_of(at - 1) if self.steps[at - 1].op == "EXTENDED_ARG" else self.steps[at].offset

    def _takes_nothing(self, at: int) -> bool:
        op, value = self.steps[at][:2]
        is_load = op.startswith("LOAD_") and not op.startswith(_LOADS_FROM_THE_STACK)
        return is_load or op in (*_IDLE, "PUSH_NULL") or (op.startswith("BUILD_") and value == 0)

    def callee(self, call: int | None) -> int | None:
        """The instruction that loaded what a call calls. That and one more slot lie where the result will."""
        if call is None or not self.steps[call].op.startswith("CALL") or "INTRINSIC" in self.steps[call].op:
            return None
        slot = self._depth_after(call)
        for at in reversed(range(call)):
            op, before = self.steps[at].op, self._depths[at]
            if op not in (*_IDLE, "PUSH_NULL") and (before <= slot or (before == slot + 1 and op in ATTRIBUTE)):
                return at
        return None

    def call_of(self, at: int) -> int | None:
        """The instruction that calls what this one loads."""
        return call if self.callee(call := self.taker(at)) == at else None

    def loads_of(self, variable: str) -> list[int]:
        # LOAD_FAST of a cell loads the cell itself, for a closure.
        reads = ("LOAD_DEREF",) if variable in self.code.co_cellvars else ("LOAD_DEREF", "LOAD_FAST")
        steps = enumerate(self.steps)
        return [at for at, (op, name, *_) in steps if op.startswith(reads) and name == variable and "CLEAR" not in op]
