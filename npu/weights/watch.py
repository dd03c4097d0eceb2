"""Notices a write to a file that weights are mapped from, which changes the weights themselves."""

import ctypes
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from npu.config.identity import ModelChanged
from npu.config.spec import ModelError
from npu.weights.digest import Content, Stamp, Tick, read_open_weights

_IN_MODIFY = 2


class OpenFile:
    """One of the checkpoint's files. A rename or a new file under its name does not affect it."""

    def __init__(self, path: Path, pinned: Content | None, tick: Tick) -> None:
        """Raises OSError, or ModelChanged unless the file has the `pinned` content."""
        self.path, self.fd = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.fd)
        self._digest = pinned.digest if pinned else None
        self.stamp = pinned.stamp if pinned else Stamp.of(self.fd)
        self.check(tick, was_read=False)

    def check(self, tick: Tick, *, was_read: bool) -> None:
        """`was_read` says that a result depends on what the file held since the last check."""
        try:
            now = Stamp.of(self.fd)
        except OSError as error:  # on NFS, another host can remove a file that is open here
            raise ModelChanged(self.path, f"was lost ({error.strerror})") from None
        if now == self.stamp:
            return
        # Even if it has the right bytes now, it may have had others in between.
        is_suspect = was_read and now.modified_ns != self.stamp.modified_ns
        if is_suspect or now.size != self.stamp.size:
            raise ModelChanged(self.path)
        try:
            content = read_open_weights(self.path, self.fd, tick)
        except ModelError as error:
            raise ModelChanged(self.path) from error
        if self._digest not in (None, content.digest):
            raise ModelChanged(self.path)
        self.stamp = content.stamp


class CacheFiles:
    """The mapped files of the weight cache. There are hundreds, so inotify says when to check."""

    def __init__(self, folder: Path) -> None:
        self._stamps: dict[Path, Stamp] = {}
        libc = ctypes.CDLL(None)
        self._events: int = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._events >= 0:
            weakref.finalize(self, os.close, self._events)
        self._is_told = libc.inotify_add_watch(self._events, bytes(folder), _IN_MODIFY) >= 0

    def add(self, path: Path, stamp: Stamp) -> None:
        self._stamps[path] = stamp

    def check(self) -> None:
        if self._is_told:  # false if the user has run out of inotify instances
            try:
                os.read(self._events, 1 << 20)
            except BlockingIOError:
                return
        if path := self.changed():
            raise ModelError(f"{path}, in the weight cache, has changed while in use")

    def changed(self) -> Path | None:
        for path, mapped in self._stamps.items():
            with suppress(FileNotFoundError):  # a removed file stays mapped as it was
                now = Stamp.of(path)
                if now.inode == mapped.inode and now.modified_ns != mapped.modified_ns:
                    return path
        return None


class Watch:
    """The files that one runner's weights are mapped from. On a card there are none."""

    def __init__(self, tick: Callable[[str], None]) -> None:
        self._tick = tick
        self._files: list[tuple[weakref.ref[object], OpenFile]] = []
        self._failure: ModelError | None = None
        self.cache: CacheFiles | None = None

    def add(self, file: OpenFile, mapping: object) -> None:
        """`file` is watched for as long as any tensor keeps its `mapping` alive."""
        self._files.append((weakref.ref(mapping), file))

    def is_touched(self) -> bool:
        """Whether `check` has anything to examine. Any thread may call this."""
        files = (file for mapping, file in self._files if mapping() is not None)
        try:
            touched = any(Stamp.of(file.fd) != file.stamp for file in files)
        except OSError:
            return True
        return touched or bool(self._failure or (self.cache and self.cache.changed()))

    def check(self, *, was_read: bool = True) -> None:
        """Call this after computing a result and before using it.

        Once it raises, it always does.
        """
        if self._failure is not None:
            raise ModelError(str(self._failure))
        self._files = [each for each in self._files if each[0]() is not None]
        try:
            for _, file in self._files:
                file.check(lambda: self._tick("checking the weights"), was_read=was_read)
            if self.cache is not None:
                self.cache.check()
        except ModelError as error:
            self._failure = error
            raise
