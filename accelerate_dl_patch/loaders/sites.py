"""What the script's running code shows: where it opens a pass, and whether it can bear one that ends early.

A statement is known by the names and strings on its line, so another run can recognise it although the script has been
moved, reformatted or edited elsewhere. Nothing is read from the file, which may have changed since, or may not exist.
"""

import dis
import gc
import inspect
import itertools
import sys
import zlib
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, GeneratorType
from typing import NamedTuple

import torch

from ..checkpoint.position import Site

_NAMING = frozenset({*dis.hasname, *dis.haslocal, *dis.hasfree})
_JUMPS = frozenset({*dis.hasjrel, *dis.hasjabs})
_MOST_WRAPPERS = 4  # such as `enumerate` and a progress bar


class Frame(NamedTuple):
    """Unlike a real frame, it keeps none of the script's variables alive."""

    code: CodeType
    line: int
    offset: int


class Stack(NamedTuple):
    frames: tuple[Frame, ...]  # outermost first
    has_grad: bool

    @property
    def lines(self) -> list[tuple[CodeType, int]]:
        """Without the offsets, which move once the interpreter has specialised a call."""
        return [(frame.code, frame.line) for frame in self.frames]


def here() -> Stack:
    frames = []
    frame = inspect.currentframe()
    while frame is not None:
        if not frame.f_globals.get("__name__", "").startswith("accelerate_dl_patch."):
            frames.append(Frame(frame.f_code, frame.f_lineno, frame.f_lasti))
        frame = frame.f_back
    return Stack(tuple(reversed(frames)), torch.is_grad_enabled())


def site_of(opening: Stack, training: Stack) -> Site | None:
    """The statement of `opening` in the innermost function that also trains. None if that is another thread's."""
    depth = last_common_frame(opening, training)
    if depth is None:
        return None
    frame = opening.frames[depth]
    caller = _caller(opening, depth)
    statement = _statement(frame)
    twins = _lines_with(frame.code, statement)
    return Site(
        function=frame.code.co_name,
        statement=statement,
        twin=twins.index(frame.line),
        twins=len(twins),
        training_statement=_statement(training.frames[depth]),
        caller=caller.code.co_name if caller else None,
        calling_statement=_statement(caller) if caller else 0,
        has_grad=opening.has_grad,
    )


def is_at(stack: Stack, site: Site) -> bool:
    if stack.has_grad != site.has_grad:
        return False
    return any(
        _is_statement_of(frame, site) and _is_caller_of(_caller(stack, depth), site)
        for depth, frame in enumerate(stack.frames)
        if frame.code.co_name == site.function
    )


def is_in_epoch_loop(stack: Stack, opening: Stack, training: Stack) -> bool:
    """Whether `stack` lies in the innermost loop around the training loop, which `opening` began."""
    depth = last_common_frame(opening, training)
    shared = last_common_frame(stack, opening)
    if depth is None or shared is None:
        return False
    for level in range(depth, max(depth - 2, -1), -1):  # That loop is in the same function or in its caller.
        frame = opening.frames[level]
        around = [loop for loop in _loops(frame.code) if loop.holds(frame) and not loop.is_asking(frame)]
        if around:
            innermost = max(around)
            return shared >= level and innermost.holds(stack.frames[level])
    return False


def is_cached_by_cycle() -> bool:
    """Whether the pass that is being opened is read by `itertools.cycle`, which repeats its first pass for good."""
    reached = [each for each in gc.get_objects() if type(each) is itertools.cycle]
    for _ in range(_MOST_WRAPPERS):
        reached = [each for each in gc.get_referents(*reached) if issubclass(type(each), Iterator)]
        if any(type(each) is GeneratorType and each.gi_running for each in reached):
            return True
    return False


def last_common_frame(one: Stack, other: Stack) -> int | None:
    depth = None
    for level, (ours, theirs) in enumerate(zip(one.frames, other.frames, strict=False)):
        if ours.code is not theirs.code:
            break
        depth = level
        if ours.line != theirs.line:
            break
    return depth


def _caller(stack: Stack, depth: int) -> Frame | None:
    """What lies above a module is the launcher's, and may differ from run to run."""
    if depth == 0 or stack.frames[depth].code.co_name == "<module>":
        return None
    return stack.frames[depth - 1]


def _is_statement_of(frame: Frame, site: Site) -> bool:
    twins = _lines_with(frame.code, site.statement)
    if len(twins) == site.twins and twins[site.twin] == frame.line:
        return True
    # The `for` itself may have been edited, or copied for a pass of another kind.
    training_lines = _lines_with(frame.code, site.training_statement)
    loops = [loop for loop in _loops(frame.code) if loop.is_asking(frame)]
    return any(loop.first_line < line <= loop.last_line for loop in loops for line in training_lines)


def _is_caller_of(caller: Frame | None, site: Site) -> bool:
    """One function may serve for training and for evaluation. The call tells them apart, unless it has been edited."""
    if caller is None or caller.code.co_name != site.caller:
        return caller is None and site.caller is None
    lines = _lines_with(caller.code, site.calling_statement)
    return not lines or caller.line in lines


# Reading bytecode


class _CodeLoop(NamedTuple):
    head: int  # the offset to which it jumps back; for a `for`, that of the instruction which calls `next`
    first_line: int
    last_line: int

    def holds(self, frame: Frame) -> bool:
        return frame.offset >= self.head and frame.line <= self.last_line

    def is_asking(self, frame: Frame) -> bool:
        """Whether the frame waits for this loop's next item."""
        return _instruction_at(frame).offset == self.head


@lru_cache(maxsize=64)
def _instruction_at(frame: Frame) -> dis.Instruction:
    """Once the interpreter has specialised an instruction, the frame's offset may point at the cache behind it."""
    return [each for each in dis.get_instructions(frame.code) if each.offset <= frame.offset][-1]


def _instructions(code: CodeType) -> Iterator[tuple[int, dis.Instruction]]:
    """Each with its line."""
    starts = dict(dis.findlinestarts(code))
    line = code.co_firstlineno
    for instruction in dis.get_instructions(code):
        line = starts.get(instruction.offset) or line
        yield line, instruction


@lru_cache(maxsize=64)
def _statements(code: CodeType) -> dict[int, int]:
    """By line."""
    words: defaultdict[int, set[str]] = defaultdict(set)
    for line, instruction in _instructions(code):
        value = instruction.argval
        found = words[line]
        if instruction.opcode in _NAMING:
            found.update(value if isinstance(value, tuple) else [value])  # From Python 3.13, one may name two.
        elif instruction.opcode in dis.hasconst and isinstance(value, (bool, str)):
            found.add(repr(value))
    return {line: zlib.crc32(ascii(sorted(found)).encode()) for line, found in sorted(words.items())}


def _statement(frame: Frame) -> int:
    return _statements(frame.code)[frame.line]


def _lines_with(code: CodeType, statement: int) -> list[int]:
    return [line for line, each in _statements(code).items() if each == statement]


@lru_cache(maxsize=64)
def _loops(code: CodeType) -> list[_CodeLoop]:
    listed = list(_instructions(code))
    places = {instruction.offset: place for place, (_, instruction) in enumerate(listed)}
    loops = {}
    for end, (line, jump) in enumerate(listed):
        if jump.opcode not in _JUMPS or jump.argval > jump.offset:
            continue
        body = [each for each in listed[places[jump.argval] : end + 1] if each[1].opcode != dis.EXTENDED_ARG]
        first_line, head = body[0]
        if line >= first_line:  # Newer versions put `except` blocks last, and jump back from there to a later line.
            loops[head.offset] = _CodeLoop(head.offset, first_line, max(line for line, _ in body))
    return list(loops.values())


class Opener(NamedTuple):
    """Where the script was at the two calls that begin a pass."""

    iter: Stack
    next: Stack


_CATCH_ALL = ("Exception", "BaseException")


def would_crash(opener: Opener, asking: Stack) -> bool:
    """Whether a `StopIteration` would end the script. `asking` is where it has asked for one more batch.

    On stock, a plain pass has all of the epoch's batches, also after a load. So a script may call `next` as many times
    as `len` says.
    """
    if opener.iter.lines == opener.next.lines:  # Something like `itertools.chain` has made the iterator, and reads it.
        return False
    innermost = asking.frames[-1]
    if not _calls_next(innermost) or _catches_all(innermost):
        return False
    frames = asking.frames[last_common_frame(opener.iter, asking) :]  # Those further out are a launcher's.
    return not any(frame.code.co_name == "__next__" or _catches_the_end(frame) for frame in frames)


def _calls_next(frame: Frame) -> bool:
    """Without a default."""
    call = _instruction_at(frame)
    return "CALL" in call.opname and call.arg == 1 and "next" in frame.code.co_names


def _catches_the_end(frame: Frame) -> bool:
    return "StopIteration" in frame.code.co_names and any(_handlers(frame.code, frame.offset))


def _catches_all(frame: Frame) -> bool:
    listed = [each for each in dis.get_instructions(frame.code) if each.opname not in ("PUSH_EXC_INFO", "DUP_TOP")]
    for handler in _handlers(frame.code, frame.offset):
        first = next(each for each in listed if each.offset >= handler)
        is_bare = first.opname == "POP_TOP"
        if is_bare or first.argval in _CATCH_ALL:
            return True
    return False


def _handlers(code: CodeType, offset: int) -> Iterator[int]:
    """Where the `except` and `with` blocks around an instruction take over."""
    if sys.version_info < (3, 11):
        setups = (each for each in dis.get_instructions(code) if each.opname in ("SETUP_FINALLY", "SETUP_WITH"))
        yield from (each.argval for each in setups if each.offset < offset < each.argval)
        return
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    for _ in entries:  # Each handler lies in the range of the next one out.
        around = [entry.target for entry in entries if entry.start <= offset < entry.end]
        if not around:
            return
        offset = around[0]
        yield offset
