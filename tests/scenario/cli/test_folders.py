"""The commands on a folder of many small files, and `send --follow` with a real daemon."""

import gzip
import json
import random
from contextlib import contextmanager

import yaml

from monitor.core.times import HOUR, MINUTE, iso, now
from tests.running import command
from tests.services.forkserver import COMMAND
from tests.services.process import Process
from tests.services.waiting import wait_for
from tests.unit.ingest.following import lines

MODELS = {"m": {"task": "binary", "segments": ["city"]}}


def traffic():
    """Returns predictions, with some repeats, and their outcomes."""
    generator, start = random.Random(0), now() - 12 * HOUR
    predictions = [
        {"id": f"p{at}", "ts": iso(start + at * MINUTE), "score": generator.random(), "city": generator.choice("xy")}
        for at in range(600)
    ]
    outcomes = [{"id": each["id"], "label": int(generator.random() < each["score"])} for each in predictions]
    return predictions + predictions[:10], outcomes


def as_lines(events):
    return "".join(json.dumps(event) + "\n" for event in events).encode()


def as_small_files(predictions, outcomes):
    """Returns the contents of a folder by path, with the outcomes under `labels`."""
    files = {"_SUCCESS": b""}
    for number, start in enumerate(range(0, len(predictions), 5)):
        content = as_lines(predictions[start : start + 5])
        name, content = ("jsonl.gz", gzip.compress(content)) if number % 3 else ("log.2026-03-04", content)
        files[f"{number // 10}/part [{number}].{name}"] = content
    return files | {f"labels/{at}.json": json.dumps(outcomes[at::20]).encode() for at in range(20)}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def replayed(folder, predictions, outcomes):
    (folder / "monitor.yml").write_text(yaml.safe_dump({"models": MODELS}))
    done = command("replay", "monitor.yml", predictions, "--outcomes", outcomes, "--json", cwd=folder)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    return report["events"], report["models"], report["notes"]


@contextmanager
def following(folder, daemon, *locations, **options):
    words = [*COMMAND, "send", "--follow", *locations, "--url", daemon.url, "--progress", folder / "progress"]
    process = Process("follow", [*words, "--interval", "0.05"], folder, lambda: True, fork=True, **options)
    process.start()
    try:
        yield process
    finally:
        process.kill()


def wait_for_output(process, text, times=1):
    wait_for(lambda: process.log.read_text().count(text) >= times, f"{text!r} in {process.log}")


def test_a_folder_gives_the_report_of_one_file_and_an_unreadable_file_is_said(tmp_path):
    predictions, outcomes = traffic()
    write(tmp_path, {"p.jsonl": as_lines(predictions), "o.jsonl": as_lines(outcomes)})
    write(tmp_path / "logs", as_small_files(predictions, outcomes))
    events, models, notes = replayed(tmp_path, "p.jsonl", "o.jsonl")
    assert (events["accepted"], events["duplicate"]) == (1200, 10)
    write(tmp_path, {"logs/3/broken.gz": b"junk"})
    missing = "1 file or folder could not be read, and the events there are missing."
    assert replayed(tmp_path, "logs", "logs/labels/*.json") == (events, models, [missing, *notes])

    drafted = command("init", "logs", "--outcomes", "logs/labels", cwd=tmp_path)
    assert yaml.safe_load(drafted.stdout)["models"]["logs"]["task"] == "binary"
    checked = command("check", "monitor.yml", "logs", "--outcomes", "logs/labels", cwd=tmp_path)
    assert "600 predictions, 600 with an outcome" in checked.stdout
    assert "Left out of logs: 1 hidden (logs/_SUCCESS)." in checked.stderr
    assert "Cannot read logs/3/broken.gz" in checked.stderr


def test_send_carries_the_path_to_the_model_and_not_into_rejects(start_daemon, tmp_path):
    daemon = start_daemon({"models": {"m": {"task": "binary", "segments": ["file"], "fields": {"file": "$path"}}}})
    write(tmp_path, {"logs/a.jsonl": lines(1), "logs/b.gz": b"junk", "logs/c.jsonl": b'{"id": 2, "score": 7}'})
    done = command("send", "logs", "--url", daemon.url, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "Sent: 1 accepted, 0 duplicate, 0 late, 1 rejected, 0 skipped.\n")
    assert "logs/c.jsonl, line 1: rejected (bad_score)" in done.stderr
    assert "Cannot read logs/b.gz" in done.stderr
    [version] = daemon.wait_until_read(2)["models"]["m"]["versions"].values()
    assert [*version["segments"]["file"]] == [f"{tmp_path}/logs/a.jsonl"]
    rejects = daemon.get("/v1/rejects").text
    assert ("bad_score" in rejects, "c.jsonl" in rejects) == (True, False)


def test_follow_waits_for_the_daemon_and_repeats_nothing_after_a_sigkill(start_daemon, tmp_path):
    daemon = start_daemon({"models": MODELS}, start=False)
    write(tmp_path, {"logs/15/a.log": lines(1, 2)})
    with following(tmp_path, daemon, tmp_path / "logs") as process:
        wait_for_output(process, "Is the daemon running?")
        daemon.process.start()
        wait_for_output(process, "Sent: 2 accepted")
        process.kill()
        write(tmp_path, {"logs/15/a.log": lines(1, 2, 3), "logs/14/late.log": lines(4, 5)})
        process.start()
        wait_for_output(process, "Sent: 3 accepted")
        process.stop()
        assert process.exit_status == 0
    events = daemon.wait_until_read(5)["events"]
    assert (events["read"], events["accepted"]) == (5, 5)


def test_follow_ends_if_the_daemon_refuses_it(start_daemon, tmp_path):
    daemon = start_daemon({"models": MODELS, "token": "secret"})
    write(tmp_path, {"logs/a.log": lines(1)})
    done = command("send", "--follow", "logs", "--url", daemon.url, "--progress", "progress", cwd=tmp_path)
    assert (done.returncode, "--token" in done.stderr) == (2, True)
