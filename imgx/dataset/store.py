"""What the scenes file and the image folder share: a journal, and a visible file of JSON lines made from it.

The journal says what is done. The visible file may be emptied, torn or deleted and is rebuilt, but lines that the
user edited or added there are kept.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import msgspec

from imgx.dataset.disk import replacing, writing
from imgx.dataset.journal import Entry, Journal, Key
from imgx.errors import ImgxError, UsageError
from imgx.scenes.notes import Notes
from imgx.scenes.reader import digest
from imgx.scenes.row import Row

Job = TypeVar("Job")


@dataclass
class Plan(Generic[Job]):
    pending: list[Job] = field(default_factory=list)  # those never tried, then those that failed before
    done: list[bytes] = field(default_factory=list)  # a JSON line, without its newline, for each finished one
    notes: Notes = field(default_factory=Notes)


@dataclass
class Counts:
    new: int = 0
    already_done: int = 0
    failed: int = 0  # in this run
    total: int = 0  # all that the output holds, from any input


class _Named(msgspec.Struct):
    """The fields that say which entry a visible line stands for."""

    id: Any = None
    index: Any = 0
    file_name: Any = ""
    scene: msgspec.Raw = msgspec.Raw(b"")


class Store(ABC, Generic[Job]):
    """A context manager. Opening locks the output, and closing brings the visible file up to date."""

    noun: str

    def __init__(self, path: Path, visible: Path, journal: Path, settings: dict[str, Any], overwrite: bool) -> None:
        self.path, self.visible, self.journal = path, visible, Journal(journal)
        self.counts = Counts()
        self.is_stdout = visible.exists() and os.path.samestat(visible.stat(), os.fstat(1))
        self._on_disk: list[bytes] | None = []  # None when the visible file is known to need rewriting
        self._foreign: list[bytes] = []
        self._open = False
        self.journal.lock(path)
        try:
            self._start(msgspec.json.decode(msgspec.json.encode(settings, enc_hook=str)), overwrite)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self.close()
        except ImgxError:
            if error is None:  # the first cause is the one to report
                raise

    def plan(self, jobs: Iterable[Job]) -> Plan[Job]:
        """Record what is wanted, and say what is left to do. Call it once, before any `finish` or `fail`.

        A finished row whose scene or settings have changed is pending again, with a note. An id that the output
        holds for another prompt is a `UsageError`, raised before anything is changed.
        """
        plan: Plan[Job] = Plan()
        asked: dict[Key, Row] = {}
        retries: list[Job] = []
        changes, stale = [], []
        for job in jobs:
            key, row = self._identify(job)
            if key in asked:
                raise UsageError(f"{row.source}: id {row.id!r} is asked for twice; see also {asked[key].source}")
            asked[key] = row
            entry = self.journal.entries.get(key)
            if entry is None:
                changes.append(Entry(key))
                plan.pending.append(job)
            elif entry.state != "done":
                (retries if entry.state == "failed" else plan.pending).append(job)
            elif entry.prompt != digest(row.prompt):
                raise UsageError(
                    f"{row.source}: {self.path} already holds id {row.id!r} for a different prompt. Give this row "
                    "another id, write elsewhere with -o, or start again with --overwrite"
                )
            elif entry.content != self._content(job):
                plan.notes.add(f"rows changed since their {self.noun} was made, to be made again", row.source)
                stale.append(entry)
                changes.append(Entry(key))
                plan.pending.append(job)
            else:
                if row.meta and (updated := _with_meta(entry, row.meta)):
                    plan.notes.add(f"finished {self.noun}s whose meta was updated", row.source)
                    changes.append(entry := updated)
                plan.done.append(bytes(entry.record))
        plan.pending += retries
        self.journal.add(changes)
        self.counts.already_done = len(plan.done)
        self.counts.total -= len(stale)
        self._prepare(stale)
        return plan

    def close(self) -> None:
        try:
            if self._open:
                self._open = False
                self._publish()
        finally:
            self.journal.close()

    @abstractmethod
    def _identify(self, job: Job) -> tuple[Key, Row]: ...

    @abstractmethod
    def _inputs(self, job: Job) -> object:
        """Everything but the prompt that decides the job's result."""

    @abstractmethod
    def _prepare(self, stale: list[Entry]) -> None:
        """Get ready for new results, and take the stale ones out of the output."""

    def _exists(self, file: str) -> bool:
        return True

    def _erase(self) -> None:
        self.visible.unlink(missing_ok=True)

    def _content(self, job: Job) -> str:
        return digest(msgspec.json.encode(self._inputs(job), order="sorted").decode())

    def _record_done(self, job: Job, record: dict[str, Any]) -> bytes:
        key, row = self._identify(job)
        line = msgspec.json.encode(record)
        file = record.get("file_name", "")
        self.journal.add([Entry(key, "done", digest(row.prompt), self._content(job), file, msgspec.Raw(line))])
        return line

    def _record_failure(self, job: Job, reason: str, seed: int | None = None) -> Entry:
        key, row = self._identify(job)
        entry = Entry(key, "failed", reason=reason.encode(errors="replace").decode(), seed=seed, about=row.prompt[:80])
        self.journal.add([entry])
        self.counts.failed += 1
        return entry

    def _count_new(self) -> None:
        self.counts.new += 1
        self.counts.total += 1

    def _start(self, settings: dict[str, Any], overwrite: bool) -> None:
        entries = self.journal.load(skip_damaged=overwrite).entries
        if overwrite:
            with writing(self.path):
                self._erase()
            entries.clear()
        for key, entry in entries.items():
            if entry.state == "done" and not self._exists(entry.file):
                entries[key] = Entry(key)
        self._read_visible()
        self._open = True
        self.counts.total = sum(entry.state == "done" for entry in entries.values())
        before = self.journal.settings or {}
        changed = [name for name in before | settings if before.get(name) != settings.get(name)]
        if changed and self.counts.total:
            differences = "; ".join(f"{name} {before.get(name)!r}, not {settings.get(name)!r}" for name in changed)
            raise UsageError(
                f"{self.path} was made with {differences}. Write elsewhere with -o, or start again with --overwrite"
            )
        if changed or not entries:
            self.journal.restart(settings)

    def _read_visible(self) -> None:
        if not self.visible.exists():
            return
        decode = msgspec.json.Decoder(_Named).decode
        lines, exact = [], True
        with self.visible.open("rb") as stream:
            for number, raw in enumerate(stream, 1):
                line = raw.removeprefix(b"\xef\xbb\xbf").strip()
                exact = exact and raw.endswith(b"\n") and len(raw) == len(line) + 1 > 1
                try:
                    named = decode(line)
                except (msgspec.DecodeError, ValueError) as error:
                    if line and raw.endswith(b"\n"):
                        raise UsageError(f"{self.visible}:{number}: {error}; repair or delete that line") from None
                    continue
                entry = self.journal.entries.get((str(named.id), named.index if isinstance(named.index, int) else 0))
                if entry is None:
                    if self._exists(str(named.file_name)):
                        self._foreign.append(line)
                elif entry.state == "done" and named.scene and named.file_name == entry.file:
                    entry.record = msgspec.Raw(line)
                lines.append(line)
        self._on_disk = lines if exact else None

    def _publish(self) -> None:
        done = [bytes(entry.record) for entry in self.journal.entries.values() if entry.state == "done"]
        if (lines := done + self._foreign) == self._on_disk:
            return
        if lines:
            with replacing(self.visible) as stream:
                stream.writelines(part for line in lines for part in (line, b"\n"))
        else:
            self.visible.unlink(missing_ok=True)
        self._on_disk = lines


def _with_meta(entry: Entry, meta: dict[str, Any]) -> Entry | None:
    """The entry with these columns merged into its record, or None if it has them already."""
    record = msgspec.json.decode(entry.record)
    held: Any = record.get("meta") or {}
    as_text = isinstance(held, str)
    held = msgspec.json.decode(held) if as_text else held
    if held | meta == held:
        return None
    record["meta"] = msgspec.json.encode(held | meta).decode() if as_text else held | meta
    return msgspec.structs.replace(entry, record=msgspec.Raw(msgspec.json.encode(record)))
