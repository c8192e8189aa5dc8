"""Samples from tar files, with the byte offsets that they lie at.

WebDataset reads a tar file as a stream and tells no offsets, so this file walks the members itself. Opening shards and
grouping members into samples are left to the library, and errors go to the script's handlers as they do there.
"""

import io
import os
import re
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any, NamedTuple

from ...checkpoint.remainder import ShardRanges
from ...errors import CheckpointError
from .plan import PipelinePlan
from .state import NO_HEADER, Span, TarState, unpack_spans

Sample = dict[str, Any]
OpenShard = dict[str, Any]  # the library's record: "url", "stream" and perhaps "local_path"

_METADATA = re.compile(r"__[^/]*__($|/)|___?$")  # names that WebDataset passes over
_END_OF_SAMPLE: dict[str, Any] = {}  # tells `group_by_keys` that a sample is complete


class _Member(NamedTuple):
    url: str
    # From its header to the end of the shard or byte range; None if the shard cannot be entered there.
    rest: Span | None


_File = tuple[_Member, dict[str, Any]]  # with the library's record of it


class TarReader:
    """The samples of a worker's shards, or of some byte ranges in them, from the top or from a saved state."""

    def __init__(self, plan: PipelinePlan, ranges: Iterator[ShardRanges], saved: TarState) -> None:
        self._plan = plan
        self._shards_done = saved.shards_done
        self._shards_begun = saved.shards_done
        self._ended = saved.ended
        # A sample is complete only when the first member of the next has been read, so a resume starts at this one.
        self._member: _Member | None = None
        self._has_skipped_an_end = False
        #: The packed span of the latest sample. None if it could not be read again.
        self.latest: bytes | None = None
        self._ranges = islice(ranges, self._shards_done, None)
        self._byte_ranges: list[Span] = []  # of the latest shard; none for all of it
        self._resume_at = unpack_spans(saved.rest)[0] if saved.rest else None

    def state(self) -> TarState | None:
        """The place after the latest sample. None inside a shard that turned out to be compressed, or a pipe."""
        if self._ended or self._member is None:
            return TarState(self._shards_done, None, self._ended)
        if self._member.rest is None:
            return None
        return TarState(self._shards_done, self._member.rest.packed(), ended=False)

    def samples(self) -> Iterator[Sample]:
        """Raises at once if the shard to go on in has changed, so that no handler can swallow that."""
        if self._ended:
            return iter(())
        if self._resume_at is not None:
            shard = _reopen(self._plan, self._resume_at)
            with closing(shard["stream"]):
                _enter(shard, self._resume_at)
            # Until the reader is asked for a sample, it stays at the saved place.
            self._member = _Member(shard["url"], self._resume_at)
        return self._grouped()

    def _grouped(self) -> Iterator[Sample]:
        from webdataset.tariterators import group_by_keys

        grouping = self._plan.tar.grouping | {"handler": self._grouping_failed}
        for sample in group_by_keys(self._files(), **grouping):
            first: _Member = sample["__url__"]  # See `_as_file`.
            sample["__url__"] = first.url
            self.latest = self._span_from(first)
            yield sample

    def _grouping_failed(self, error: Exception) -> bool:
        goes_on = self._plan.tar.grouping["handler"](error)
        if not goes_on:
            self._ended = True
        return goes_on

    def _span_from(self, first: _Member) -> bytes | None:
        if self._has_skipped_an_end:  # This sample may have members from two shards.
            self._has_skipped_an_end = False
            return None
        if first.rest is None:
            return None
        following = self._member.rest if self._member else None
        if following is None or self._ended:
            return first.rest.packed()
        shard, size, start, stop, header = first.rest
        return Span(shard, size, start, min(following.start, stop), header).packed()

    def _counted_shards(self) -> Iterator[dict[str, str]]:
        """The opener passes over shards that it cannot open, so they are counted on their way into it."""
        for entry in self._ranges:
            self._shards_begun += 1
            self._byte_ranges = unpack_spans(entry.byte_ranges or b"")
            yield {"url": self._plan.urls[entry.shard]}

    def _files(self) -> Iterator[dict[str, Any]]:
        for shard in self._plan.tar.open_shards(self._counted_shards()):
            self._shards_done = self._shards_begun - 1
            byte_ranges = self._byte_ranges_in(shard)
            files = (
                _files_in_byte_ranges(self._plan, shard, byte_ranges) if byte_ranges else _files_in(self._plan, shard)
            )
            try:
                for member, file in files:
                    self._member = member
                    yield file
            except CheckpointError:  # A changed shard is not for the script's handler to pass over.
                raise
            except Exception as error:
                error.args += (shard["url"],)
                self._has_skipped_an_end = True
                if self._plan.tar.handler(error):
                    continue
                break
            self._member = None
            self._shards_done = self._shards_begun
            yield _END_OF_SAMPLE
        self._ended = True

    def _byte_ranges_in(self, shard: OpenShard) -> list[Span]:
        span = self._resume_at
        self._resume_at = None
        if span is None:
            return self._byte_ranges
        if self._plan.shard_indices[shard["url"]] != span.shard:
            raise _changed(self._plan.urls[span.shard], f"{shard['url']} now comes in its place")
        return span.and_later(self._byte_ranges)


def read_again(plan: PipelinePlan, spans: list[Span]) -> list[Sample]:
    """The samples at `spans`. Each shard is opened once, and read from front to back."""
    found: dict[int, Sample] = {}
    by_shard: dict[int, list[int]] = {}
    for slot in sorted(range(len(spans)), key=spans.__getitem__):
        by_shard.setdefault(spans[slot].shard, []).append(slot)
    for slots in by_shard.values():
        shard = _reopen(plan, spans[slots[0]])
        with closing(shard["stream"]):
            for slot in slots:
                found[slot] = _sample_at(plan, shard, spans[slot])
    return [found[slot] for slot in range(len(spans))]


def _sample_at(plan: PipelinePlan, shard: OpenShard, span: Span) -> Sample:
    from webdataset.tariterators import group_by_keys

    files = (file for _, file in _members(plan, shard, _enter(shard, span), span.shard_size, span.stop))
    sample = next(group_by_keys(files, **plan.tar.grouping), None)
    if sample is None:
        raise _changed(shard["url"], f"it gives no sample at byte {span.start}")
    sample["__url__"] = shard["url"]
    return sample


def _files_in_byte_ranges(plan: PipelinePlan, shard: OpenShard, byte_ranges: list[Span]) -> Iterator[_File]:
    with closing(shard["stream"]):
        for byte_range in byte_ranges:
            members = _members(plan, shard, _enter(shard, byte_range), byte_range.shard_size, byte_range.stop)
            for member, file in islice(members, 1):
                # Two samples may have the same key, and now be neighbours.
                yield member, _END_OF_SAMPLE
                yield member, file
            yield from members


def _files_in(plan: PipelinePlan, shard: OpenShard) -> Iterator[_File]:
    from webdataset.tariterators import tar_file_iterator

    stream = shard["stream"]
    archive = _archive_at(stream, 0)
    if archive is not None:
        with closing(stream):
            size = _size_of(stream)
            yield from _members(plan, shard, archive, size, stop=size)
        return
    tar = plan.tar
    member = _Member(shard["url"], None)
    files = tar_file_iterator(stream, handler=tar.handler, select_files=tar.select_files, rename_files=tar.rename_files)
    for file in files:
        yield member, _as_file(shard, member, file["fname"], file["data"])


def _members(plan: PipelinePlan, shard: OpenShard, archive: Any, size: int, stop: int) -> Iterator[_File]:
    """The files of an archive that the script wants, from where it stands up to the header at `stop`."""
    tar = plan.tar
    url = shard["url"]
    index = plan.shard_indices[url]
    while (header := archive.next()) is not None and header.offset < stop:
        archive.members.clear()  # `tarfile` would keep every header of the shard.
        if not header.isreg() or _METADATA.match(header.name):
            continue
        try:
            name = tar.rename_files(header.name) if tar.rename_files else header.name
            if tar.select_files is not None and not tar.select_files(name):
                continue
            data = _content(archive, header)
        except Exception as error:
            if tar.handler(error):
                continue
            return
        member = _Member(url, Span(index, size, header.offset, stop, _checksum(header)))
        yield member, _as_file(shard, member, name, data)


def _content(archive: Any, header: Any) -> bytes:
    if header.issparse():
        return archive.extractfile(header).read()
    # `extractfile` builds two file objects for each member. Sparing those pays for keeping track of the offsets.
    archive.fileobj.seek(header.offset_data)
    content = archive.fileobj.read(header.size)
    if len(content) < header.size:
        raise tarfile.ReadError("unexpected end of data")
    return content


def _as_file(shard: OpenShard, member: _Member, name: str, data: bytes) -> dict[str, Any]:
    # `group_by_keys` gives a sample the "__url__" of its first file. That tells us which member the sample begins at.
    return {"fname": name, "data": data, "__url__": member, "__local_path__": shard.get("local_path")}


def _checksum(header: tarfile.TarInfo) -> int:
    # The header's own checksum is a plain sum, and so is the same for "12.jpg" and "21.jpg".
    return zlib.crc32(os.fsencode(header.name), header.chksum)


def _size_of(stream: Any) -> int:
    return os.fstat(stream.fileno()).st_size


def _archive_at(stream: Any, offset: int) -> Any:
    """None unless the stream is a file with an uncompressed tar header at `offset`."""
    if not (isinstance(stream, io.BufferedReader) and stream.seekable()):
        return None
    stream.seek(offset)
    try:
        return tarfile.TarFile(fileobj=stream)
    except tarfile.TarError:
        stream.seek(0)
        return None


def _reopen(plan: PipelinePlan, span: Span) -> OpenShard:
    url = plan.urls[span.shard]
    try:
        shard = next(plan.tar.open_shards([{"url": url}]), None)
    except OSError as error:
        raise _changed(url, f"it cannot be opened ({error})") from error
    if shard is None:
        raise _changed(url, "it cannot be opened")
    return shard


def _enter(shard: OpenShard, span: Span) -> Any:
    """The archive at the start of a saved span, after checking that the span still means what it did."""
    size = _size_of(shard["stream"])
    if size != span.shard_size:
        raise _changed(shard["url"], f"it had {span.shard_size} bytes and has {size}")
    archive = _archive_at(shard["stream"], span.start)
    header = archive.firstmember if archive else None
    if header is None or span.header not in (NO_HEADER, _checksum(header)):
        raise _changed(shard["url"], f"it has another header at byte {span.start}")
    return archive


def _changed(url: str, how: str) -> CheckpointError:
    return CheckpointError(
        f"The shard {url} has changed since the checkpoint was taken: {how}. Put the shard back as it was, or delete "
        "the checkpoint's dl_position_* files to start the data anew."
    )
