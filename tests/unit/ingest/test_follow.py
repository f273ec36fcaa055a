"""`send --follow` sends each line once, whatever happens to its files, and lists old folders only now and then."""

import gzip
import itertools
import json
import os
import random
from contextlib import closing, suppress

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from monitor.api.client import TooMuchAtOnce
from monitor.cli import follow, posting
from monitor.core.errors import UserError
from monitor.core.times import DAY, HOUR, now
from monitor.ingest.files import tail, watch
from monitor.ingest.files.bucket import Bucket
from monitor.ingest.files.location import DataFile, Location
from monitor.ingest.files.progress import Progress
from tests.unit.ingest.following import Killed, Receiver, lines


@pytest.fixture
def logs(tmp_path):
    (tmp_path / "logs").mkdir()
    return tmp_path / "logs"


@pytest.fixture
def daemon(logs, tmp_path):
    receiver = Receiver(logs, tmp_path / "record.db")
    yield receiver
    receiver.kill()


def append(path, content):
    with path.open("ab") as file:
        file.write(content)


def rotate(log, how):
    """Rotates as logrotate does: by renaming or by copying and truncating, with the older files compressed."""
    for number in range(len(list(log.parent.glob("*.gz"))) + 1, 1, -1):
        log.with_name(f"{log.name}.{number}.gz").rename(log.with_name(f"{log.name}.{number + 1}.gz"))
    if (first := log.with_name(f"{log.name}.1")).exists():
        log.with_name(f"{log.name}.2.gz").write_bytes(gzip.compress(first.read_bytes()))
    if how == "rename":
        log.rename(first)
    else:
        first.write_bytes(log.read_bytes())
    log.write_bytes(b"")


@pytest.mark.parametrize("seed", range(8))
def test_each_line_is_sent_once_through_half_lines_rotations_and_kills(seed, logs, daemon, monkeypatch, capsys):
    monkeypatch.setattr(posting, "MAX_BATCH_ROWS", 3)
    monkeypatch.setattr(tail, "BLOCK_BYTES", 100)
    monkeypatch.setattr(tail, "DIGEST_BYTES", 40)
    generator, ids, is_csv = random.Random(seed), itertools.count(), seed % 2
    log, unwritten = logs / ("a.csv" if is_csv else "a.log"), b""
    header = b"id,score\n" if is_csv else b""
    append(log, header)
    for _ in range(80):
        action = generator.choice(["write", "write", "write", "look", "look", "kill", "rename", "copy"])
        if action == "write":
            new = list(itertools.islice(ids, generator.randrange(8)))
            unwritten += b"".join(b"%d,0.5\n" % each for each in new) if is_csv else lines(*new)
            cut = generator.randint(0, len(unwritten))
            append(log, unwritten[:cut])
            unwritten = unwritten[cut:]
        elif action in ("rename", "copy"):
            append(log, unwritten)
            rotate(log, action)
            unwritten = header
        else:
            daemon.requests_left = generator.randrange(3) if action == "kill" else -1
            with suppress(Killed):
                daemon.look()
            if action == "kill":
                daemon.kill()
    append(log, unwritten)
    daemon.requests_left = -1
    daemon.look()
    assert sorted(daemon.ids) == list(range(next(ids)))
    assert "rejected (" not in capsys.readouterr().err


def test_a_half_line_waits_and_is_said_once_its_file_is_quiet(logs, daemon, capsys):
    append(log := logs / "a.jsonl", lines(1) + b'{"id": 2')
    assert (daemon.look(), capsys.readouterr().err) == ([1], "")
    os.utime(log, (0, 0))
    assert daemon.look() + daemon.look() == []
    assert capsys.readouterr().err.count("its last line has no end") == 1
    append(log, b', "score": 1}')
    assert daemon.look() == [2]
    append(log, b"\nnonsense\n")
    assert daemon.look() == []
    assert "a.jsonl, line 3: rejected (invalid_json)" in capsys.readouterr().err


@pytest.mark.parametrize(("rest", "again"), [(b"\n", []), (b"\r\n", []), (b"7\n", [2])])
def test_the_last_line_of_a_csv_file_needs_no_end_after_a_quiet_hour(rest, again, logs, daemon, monkeypatch):
    append(log := logs / "a.csv", b"id,score\n1,0.5\n2,0.5")
    os.utime(log, (now() / 1e6 - 600,) * 2)
    assert daemon.look() + daemon.look() == [1]
    with monkeypatch.context() as later:
        later.setattr(tail, "now", lambda: now() + HOUR)
        assert daemon.look() + daemon.look() == [2]
    append(log, rest + b"3,0.5\n")
    assert daemon.look() == [*again, 3]


def test_a_file_that_is_one_value_waits_until_it_is_whole(logs, daemon, capsys):
    events = [{"id": number, "score": 0.5} for number in range(6)]
    pq.write_table(pa.Table.from_pylist(events[:2]), table := pa.BufferOutputStream())
    contents = {
        "a.parquet": table.getvalue().to_pybytes(),
        "b.json": json.dumps(events[2:4], indent=1).encode(),
        "c.json": json.dumps(events[4], indent=1).encode(),
        "d.jsonl.gz": gzip.compress(lines(5)),
    }
    for share in (0.01, 0.1, 0.5, 0.9, 1):
        assert daemon.ids == []
        for name, content in contents.items():
            (logs / name).write_bytes(content[: int(len(content) * share)])
        daemon.look()
    assert daemon.ids == list(range(6))
    assert "rejected (" not in capsys.readouterr().err


def test_a_file_that_is_changed_in_the_middle_is_sent_again_and_one_that_is_touched_is_not(logs, daemon):
    (log := logs / "a.jsonl").write_bytes(lines(1, 2, 3, 4))
    daemon.look()
    os.utime(log, (1, 1))
    assert daemon.look() == []
    log.write_bytes(lines(1, 2, 7, 4))
    assert daemon.look() == [1, 2, 7, 4]


def test_a_line_that_is_too_large_for_a_request_is_rejected_alone(logs, daemon, monkeypatch, capsys):
    def post(route, body, accept=daemon.post):
        if len(body) > 200:
            raise TooMuchAtOnce
        return accept(route, body)

    monkeypatch.setattr(daemon, "post", post)
    append(logs / "a.jsonl", lines(1, 2) + b'{"id": 3, "note": "%s"}\n' % (b"x" * 200) + lines(4, 5))
    assert daemon.look() + daemon.look() == [1, 2, 4, 5]
    assert capsys.readouterr().err.count("a.jsonl, line 3: rejected (too_large)") == 1


def test_a_named_log_is_followed_into_its_rotated_file(logs, tmp_path):
    (log := logs / "a[1].log").write_bytes(lines(1))
    (logs / "other.log").write_bytes(lines(9))
    daemon = Receiver(log, tmp_path / "record.db")
    daemon.look()
    append(log, lines(2))
    log.rename(logs / "a[1].log.2026-03-04")
    log.write_bytes(lines(3))
    assert daemon.look() == [2, 3]
    daemon.kill()


def test_the_record_drops_deleted_files_after_a_day(logs, daemon, monkeypatch):
    daemon.look()
    empty = daemon.record.stat().st_size
    for number in range(300):
        (logs / f"{number}.jsonl").write_bytes(lines(number))
    daemon.look()
    for path in logs.iterdir():
        path.unlink()
    daemon.look()
    assert daemon.record.stat().st_size > empty
    monkeypatch.setattr(follow, "now", lambda: now() + 2 * DAY)
    daemon.look()
    assert daemon.record.stat().st_size == empty


def test_an_old_object_that_takes_a_deleted_ones_place_is_the_only_new_one(tmp_path):
    location = Location("b/logs", bucket=Bucket("s3://b/logs"))  # Nothing here connects to it.
    deleted, *kept, late = (DataFile(f"b/logs/{name}.jsonl", 9, DAY, location.bucket) for name in range(50))
    with closing(Progress(tmp_path / "record.db", location)) as progress:
        for file in [deleted, *kept]:
            progress.advance(file, tail.Mark(finished=(file.size, file.modified)))
        progress.tidy([deleted, *kept], 5 * DAY)
        progress.save()
    with closing(Progress(tmp_path / "record.db", location)) as progress:
        assert progress.marks_with(deleted, []) == []
        assert [file for file in [*kept, late] if not progress.is_sent(file)] == [late]
        progress.advance(late, tail.Mark(finished=(late.size, late.modified)))
        progress.tidy([*kept, late], 5 * DAY)
        assert all(map(progress.is_sent, [*kept, late]))


def test_a_record_that_is_in_use_or_damaged_is_refused(logs, daemon):
    daemon.look()
    with pytest.raises(UserError, match="Another `send --follow` is sending"):
        Receiver(logs, daemon.record).look()
    daemon.kill()
    daemon.record.write_text("no database" * 100)
    with pytest.raises(UserError, match="is damaged"):
        daemon.look()


def test_old_folders_are_listed_within_a_budget_and_no_late_file_is_missed(logs, monkeypatch):
    def write(name, time=None):
        (path := logs / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(lines(1))
        os.utime(path, time)
        return str(path)

    def look():
        return {file.path for file in watched.look(now())[0].files}

    monkeypatch.setattr(watch, "FILES_PER_LOOK", 10)
    for variant, day, hour in itertools.product("ab", range(1, 11), range(10)):
        write(f"{variant}/2026/03/{day:02}/{hour:02}/x.jsonl", (0, 0))
    write("a/2026/03/10/07/x.jsonl")
    watched = watch.Watch(Location.of(logs))
    assert len(look()) == 200
    soon = {
        write(f"{folder}/y.jsonl") for folder in ("a/2026/03/10/07", "b/2026/03/10/10", "a/2026/04/01/00", "c/2026")
    }
    late = write("b/2026/03/02/05/y.jsonl")
    looks = [look() for _ in range(20)]
    assert soon < looks[0]
    assert max(map(len, looks[:-1])) < 10
    assert late in looks[-1] & look()
