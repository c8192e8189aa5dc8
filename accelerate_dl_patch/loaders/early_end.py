"""Whether the script can bear a pass that ends early.

On stock, a plain pass has all of the epoch's batches, also after a load. So a script may call `next` as many times as
`len` says, with nothing to catch a `StopIteration`. Its running code shows that.
"""

import dis
import sys
from collections.abc import Iterator
from types import CodeType

from .passes import Opener
from .sites import Frame, Stack, last_common_frame

_CATCH_ALL = ("Exception", "BaseException")


def would_crash(opener: Opener, asking: Stack) -> bool:
    """`asking` is where the script has asked for one more batch."""
    if opener.iter.lines == opener.next.lines:  # Something like `itertools.chain` has made the iterator, and reads it.
        return False
    innermost = asking.frames[-1]
    if not _calls_next(innermost) or _catches_all(innermost):
        return False
    frames = asking.frames[last_common_frame(opener.iter, asking) :]  # Those further out are a launcher's.
    return not any(frame.code.co_name == "__next__" or _catches_the_end(frame) for frame in frames)


def _calls_next(frame: Frame) -> bool:
    """Without a default."""
    call = [each for each in dis.get_instructions(frame.code) if each.offset <= frame.offset][-1]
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
