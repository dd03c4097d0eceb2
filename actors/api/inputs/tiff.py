"""Splits a TIFF into one file for each page, without decoding any pixels.

A page then travels, is cached and is counted like any other image. Pillow could only do this by
decoding each page, which is the encoder's work.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

# By a file's first four bytes: its byte order, and whether it is a BigTIFF.
_HEADERS = {
    b"II*\0": ("<", False),
    b"MM\0*": (">", False),
    b"II+\0": ("<", True),
    b"MM\0+": (">", True),
}
_TYPE_BYTES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 6: 1, 7: 1, 8: 2, 9: 4, 10: 8, 11: 4, 12: 8, 16: 8}
_INTEGERS = {1: "B", 3: "H", 4: "I", 16: "Q"}
_LONG = 4

_SUBFILE_TYPE = 254
_THUMBNAIL_OR_MASK = 0b101
# Tags of offsets, and the tags of their lengths: strips, tiles and an old-style JPEG stream.
_LENGTH_TAGS = {273: 279, 324: 325, 513: 514}
# Tags of offsets to the tables of an old-style JPEG, and the greatest length of each table.
_TABLE_BYTES = {519: 64, 520: 272, 521: 272}
# Tags that point at metadata elsewhere in the file: sub-images, EXIF, GPS and interoperability.
_METADATA_TAGS = (330, 34665, 34853, 40965)

# A valid file stays far below these limits. They bound the work that a damaged file can cause.
_MAX_ITEMS = 2**19  # tags, strips and tiles together
_MAX_SHARED_BYTES = 16 * 2**20  # pages may share a colour profile, and each gets a copy


class DamagedTiff(Exception):
    """The message is for the client."""


@dataclass(frozen=True, slots=True)
class _Field:
    type: int
    count: int
    data: bytes | memoryview


_Directory = dict[int, _Field]


def is_tiff(data: bytes) -> bool:
    return data[:4] in _HEADERS


def split_pages(data: bytes, most: int) -> list[bytes]:
    """A TIFF for each page, but no more than `most`. Raises DamagedTiff."""
    try:
        tiff = _Tiff(data)
        pages, count = [], 0
        for directory in tiff.directories():
            count += 1
            if tiff.is_page(directory):
                pages.append(directory)
            if len(pages) == most:
                break
        return [tiff.file_of(page) for page in pages] if pages and count > 1 else [data]
    except (struct.error, OverflowError):
        raise DamagedTiff("it points beyond its end") from None


class _Tiff:
    def __init__(self, data: bytes) -> None:
        self._data = memoryview(data)
        self._order, is_big = _HEADERS[data[:4]]
        self._word, count = ("Q", "Q") if is_big else ("I", "H")
        self._offset = struct.Struct(self._order + self._word)
        self._count = struct.Struct(self._order + count)
        self._entry = struct.Struct(f"{self._order}HH{self._word}{self._offset.size}s")
        self._items_left = _MAX_ITEMS
        self._bytes_left = len(data) + _MAX_SHARED_BYTES

    def directories(self) -> Iterator[_Directory]:
        (at,) = self._offset.unpack_from(self._data, self._offset.size)
        seen = set()
        while at and at not in seen:
            seen.add(at)
            (count,) = self._count.unpack_from(self._data, at)
            self._spend(items=1 + count)
            entries = self._slice(at + self._count.size, count * self._entry.size)
            yield dict(self._fields(entries))
            (at,) = self._offset.unpack_from(self._data, at + self._count.size + len(entries))

    def is_page(self, directory: _Directory) -> bool:
        kinds = self._integers(directory, _SUBFILE_TYPE) if _SUBFILE_TYPE in directory else ()
        return not any(kind & _THUMBNAIL_OR_MASK for kind in kinds)

    def file_of(self, page: _Directory) -> bytes:
        file = bytearray(self._data[: 2 * self._offset.size])

        def append(data: bytes | memoryview) -> int:
            self._spend(size=len(data))
            file.extend(data)
            return len(file) - len(data)

        entries = []
        for tag, field in sorted(page.items()):
            if tag in _LENGTH_TAGS or tag in _TABLE_BYTES:
                offsets = [append(block) for block in self._blocks(page, tag)]
                packed = struct.pack(f"{self._order}{len(offsets)}I", *offsets)
                field = _Field(_LONG, len(offsets), packed)
            value = field.data
            if len(value) > self._offset.size:
                value = self._offset.pack(append(value))
            entries.append(self._entry.pack(tag, field.type, field.count, bytes(value)))
        directory = self._count.pack(len(entries)) + b"".join(entries) + self._offset.pack(0)
        at = append(directory)
        self._offset.pack_into(file, self._offset.size, at)
        return bytes(file)

    def _fields(self, entries: memoryview) -> Iterator[tuple[int, _Field]]:
        for tag, kind, count, value in self._entry.iter_unpack(entries):
            if kind not in _TYPE_BYTES or tag in _METADATA_TAGS:
                continue
            size = count * _TYPE_BYTES[kind]
            if size > len(value):
                value = self._slice(self._offset.unpack(value)[0], size)
            yield tag, _Field(kind, count, value[:size])

    def _blocks(self, page: _Directory, tag: int) -> list[memoryview]:
        offsets = self._integers(page, tag)
        if tag in _TABLE_BYTES:
            return [self._data[at : at + _TABLE_BYTES[tag]] for at in offsets]
        lengths = self._integers(page, _LENGTH_TAGS[tag])
        if len(lengths) != len(offsets):
            raise DamagedTiff(f"tags {tag} and {_LENGTH_TAGS[tag]} differ in length")
        return list(map(self._slice, offsets, lengths))

    def _integers(self, directory: _Directory, tag: int) -> tuple[int, ...]:
        field = directory.get(tag)
        if field is None or field.type not in _INTEGERS:
            raise DamagedTiff(f"tag {tag} is missing or holds no integers")
        self._spend(items=field.count)
        return struct.unpack(f"{self._order}{field.count}{_INTEGERS[field.type]}", field.data)

    def _slice(self, at: int, size: int) -> memoryview:
        if at + size > len(self._data):
            raise DamagedTiff("it points beyond its end")
        return self._data[at : at + size]

    def _spend(self, *, items: int = 0, size: int = 0) -> None:
        self._items_left -= items
        self._bytes_left -= size
        if self._items_left < 0:
            raise DamagedTiff(f"it has more than {_MAX_ITEMS:,} tags, strips and tiles")
        if self._bytes_left < 0:
            raise DamagedTiff("its pages overlap")
