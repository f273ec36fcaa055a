"""The commands on a real S3 server. The fixture `s3` points the environment, and so every client here, at it."""

import os
from urllib.parse import quote

import pytest

from monitor.cli import follow
from monitor.core.errors import Unreachable, UserError
from monitor.core.times import DAY, now
from monitor.ingest.files import watch
from monitor.ingest.files.bucket import Bucket
from monitor.ingest.files.listing import list_files
from monitor.ingest.files.location import Location
from tests.running import command
from tests.scenario.cli import test_folders as folders
from tests.services.s3 import KEY, REGION, SECRET
from tests.unit.ingest.following import Receiver, lines


def test_a_bucket_gives_the_report_of_a_folder(s3, tmp_path):
    bucket, files = s3.bucket(), folders.as_small_files(*folders.traffic())
    folders.write(tmp_path / "logs", files)
    for name, content in files.items():
        s3.put(f"{bucket}/logs/{name}", content)
    local = folders.replayed(tmp_path, "logs", "logs/labels")
    assert folders.replayed(tmp_path, f"s3://{bucket}/logs/", f"s3://{bucket}/*/labels/*.json") == local
    [(file, _)] = list_files([url := f"s3://{bucket}/logs/0/part [1].jsonl.gz"]).files
    assert (file.address, file.is_named) == (url, True)
    assert len(list_files([f"s3://{bucket}/logs/?/*.gz"]).files) == 66


def test_credentials_in_a_url_are_used_and_never_shown(s3, tmp_path):
    s3.put(f"{(bucket := s3.bucket())}/a.jsonl", lines(1) + b"junk")
    (tmp_path / "monitor.yml").write_text("models: {m: {task: binary, fields: {version: $path}}}")
    environment = os.environ | {"AWS_SECRET_ACCESS_KEY": "not-this-one"}
    for secret, status in {SECRET: 0, quote(SECRET, safe=""): 0, "wrong/secret": 2}.items():
        url = f"s3://{KEY}:{secret}@{bucket}?region={REGION}&endpoint_override={s3.url}"
        done = command("replay", "monitor.yml", url, "--json", "--html", "a.html", cwd=tmp_path, env=environment)
        assert done.returncode == status, done.stderr
        assert ("access is denied" if status else f"s3://{bucket}/a.jsonl, line 2") in done.stderr
        shown = done.stdout + done.stderr + (tmp_path / "a.html").read_text()
        assert (KEY in shown, secret in shown) == (False, False)


@pytest.mark.parametrize("path", ["", "/logs", "/logs/*.csv"])
def test_a_missing_bucket_is_told_from_a_missing_folder(s3, path):
    with pytest.raises(UserError, match="there is no bucket absent"):
        list_files([f"s3://absent{path}"])
    with pytest.raises(UserError, match="No file of events"):
        list_files([f"s3://{s3.bucket()}{path}"])


def test_the_record_of_old_objects_is_small_and_tells_a_late_one_from_the_rest(s3, tmp_path, monkeypatch):
    daemon = Receiver(f"s3://{(bucket := s3.bucket())}/logs", tmp_path / "record.db")
    assert daemon.look() == []
    empty = daemon.record.stat().st_size
    for number in range(100):
        s3.put(f"{bucket}/logs/{number // 50}/{number}.jsonl", lines(number))
    assert daemon.look() == list(range(100))
    assert daemon.record.stat().st_size > empty
    monkeypatch.setattr(follow, "now", lambda: now() + 3 * DAY)
    daemon.look()
    daemon.kill()
    assert (daemon.look(), daemon.record.stat().st_size) == ([], empty)
    # By the follower's clock, this object's date is three days old.
    s3.put(f"{bucket}/logs/1/100.jsonl", lines(100))
    assert daemon.look() + daemon.look() == [100]
    daemon.kill()


def test_a_look_lists_only_the_active_folders(s3, monkeypatch):
    bucket, listed, list_folder = s3.bucket(), [], Bucket.list_folder
    for day in range(10, 30):
        s3.put(f"{bucket}/a/03/{day}/x.jsonl", lines(1))
    monkeypatch.setattr(watch, "FILES_PER_LOOK", 1)
    watched = watch.Watch(Location.of(f"s3://{bucket}"))
    watched.look(now() + DAY)
    s3.put(f"{bucket}/a/04/01/x.jsonl", lines(1))
    monkeypatch.setattr(Bucket, "list_folder", lambda *call, **how: listed.append(call[1]) or list_folder(*call, **how))
    found, _ = watched.look(now() + DAY)
    assert [file.path for file in found.files] == [f"{bucket}/a/{day}/x.jsonl" for day in ("03/29", "04/01")]
    assert listed == [bucket + folder for folder in ("", "/a", "/a/03", "/a/03/29", "/a/04")]


def test_a_server_that_is_down_is_an_error_that_follow_waits_out(s3, start_daemon, tmp_path):
    daemon, bucket = start_daemon({"models": folders.MODELS}), s3.bucket()
    s3.put(f"{bucket}/15/a.jsonl", lines(1))
    [(file, _)] = list_files([f"s3://{bucket}"]).files
    with folders.following(tmp_path, daemon, f"s3://{bucket}") as process:
        folders.wait_for_output(process, "Sent: 1 accepted")
        s3.process.stop()
        with pytest.raises(Unreachable, match="the server does not answer"):
            list_files([f"s3://{bucket}"])
        with pytest.raises(Unreachable):
            file.bucket.download(file.path, tmp_path / "copy")
        folders.wait_for_output(process, "Trying again")
        s3.process.start()
        s3.put(f"{bucket}/14/b.jsonl", lines(2, 3))
        folders.wait_for_output(process, "Sent: 2 accepted")
    assert daemon.wait_until_read(3)["events"]["read"] == 3
