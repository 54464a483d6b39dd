"""Reading the edit list of a track in an MP4, MOV or 3GP file.

An edit list selects the spans of a track's media that are presented, and their order and speed. Media time is the
position in the stored samples, and presentation time is the position in playback.
"""

import struct
from fractions import Fraction
from typing import BinaryIO, NamedTuple

from .box_tree import BoxNode, read_field_after_times, read_payload

MAX_EDIT_COUNT = 1000
"""Per track. FFmpeg's index of a file grows with the number of edits times the number of samples."""
_ENTRY_FORMATS = {0: struct.Struct(">Iii"), 1: struct.Struct(">Qqi")}
"""For each version of `elst`: the duration, the media time and the rate."""
_ENTRIES_OFFSET = 8
_EMPTY_EDIT = -1
_UNIT_RATE = 2**16


class EditListError(ValueError):
    """An edit list that cannot be applied. The message completes "an edit list that"."""


class Span(NamedTuple):
    """One edit that presents media. Times are in seconds.

    Attributes:
        start: The presentation time at which it starts.
        end: The presentation time at which it ends.
        media_start: The media time that is presented at `start`.
        rate: Seconds of media per second of presentation. At 0, one frame is held.
    """

    start: Fraction
    end: Fraction
    media_start: Fraction
    rate: Fraction

    @property
    def media_end(self) -> Fraction:
        """The media time that is presented at `end`."""
        return self.media_start + (self.end - self.start) * self.rate

    def map_time(self, media_time: Fraction) -> Fraction:
        """Return the presentation time of `media_time`, clamped to the span."""
        if media_time <= self.media_start:
            return self.start
        if media_time >= self.media_end:
            return self.end
        return self.start + (media_time - self.media_start) / self.rate


def is_spliced(spans: list[Span]) -> bool:
    """Return whether `spans` do more than trim and delay a track, which is all that FFmpeg applies accurately."""
    return len(spans) > 1 or any(span.rate != 1 for span in spans)


def read_spans(file: BinaryIO, root: BoxNode, track: BoxNode) -> list[Span]:
    """Return the spans of a track, or an empty list if it has no edit list.

    Args:
        file: The video file.
        root: The root of its box tree.
        track: The `trak` node.

    Raises:
        EditListError: The edit list is truncated, too long, or has a negative rate or no timescale.
    """
    edit_list = track.find_first(b"edts", b"elst")
    if edit_list is None:
        return []
    movie_timescale = _read_timescale(file, root.find_first(b"moov", b"mvhd"))
    media_timescale = _read_timescale(file, track.find_first(b"mdia", b"mdhd"))
    if not movie_timescale or not media_timescale:
        raise EditListError("has no timescale")
    spans = []
    start = Fraction(0)
    for duration, media_time, rate in _read_entries(file, edit_list):
        end = start + Fraction(duration, movie_timescale)
        if media_time != _EMPTY_EDIT and duration:
            if rate < 0:
                raise EditListError(f"has the rate {rate / _UNIT_RATE:g}, expected 0 or more")
            spans.append(Span(start, end, Fraction(media_time, media_timescale), Fraction(rate, _UNIT_RATE)))
        start = end
    # Some muxers leave the rate of a track's only edit at 0, and players ignore it.
    if len(spans) == 1 and spans[0].rate == 0:
        return [spans[0]._replace(rate=Fraction(1))]
    return spans


def _read_timescale(file: BinaryIO, header: BoxNode | None) -> int:
    return read_field_after_times(file, header) if header else 0


def _read_entries(file: BinaryIO, edit_list: BoxNode) -> list[tuple[int, int, int]]:
    payload = read_payload(file, edit_list)
    version = 1 if payload.startswith(b"\1") else 0
    entry_format = _ENTRY_FORMATS[version]
    entry_count = int.from_bytes(payload[4:_ENTRIES_OFFSET])
    stored_count = max(0, len(payload) - _ENTRIES_OFFSET) // entry_format.size
    if entry_count > stored_count:
        raise EditListError(f"declares {entry_count} edits and holds {stored_count}")
    # FFmpeg uses the size of the box if that disagrees with the count.
    if stored_count > MAX_EDIT_COUNT:
        raise EditListError(f"has {stored_count} edits, expected at most {MAX_EDIT_COUNT}")
    return [
        entry_format.unpack_from(payload, _ENTRIES_OFFSET + index * entry_format.size) for index in range(entry_count)
    ]
