"""The format, what counts as tuned, and the `logs` command."""

import dataclasses
import errno
import fcntl
import io
import json
import re
import shutil
import threading
from pathlib import Path

import pytest
from families import SMALL
from folders import FIXTURES
from typer.testing import CliRunner

import tilescout as ts
from tilescout.cli import app
from tilescout.logs import upkeep
from tilescout.logs.record import Record
from tilescout.logs.store import LogWriter, Store
from tilescout.schedules import stock_trace

FIXTURE = FIXTURES / "log_format_1.jsonl"
GOOD, CRASHED, TRACED = map(Record.from_line, FIXTURE.read_bytes().splitlines())


def fill(folder, records):
    for record in records:
        Store(folder).append(record)
    return Store(folder)


def timed(count, **changes):
    return [
        dataclasses.replace(GOOD, knobs={"rows": n}, seconds=float(1 + n * 7 % count), time=float(n), **changes)
        for n in range(count)
    ]


def command(*arguments):
    done = CliRunner().invoke(app, ["logs", *map(str, arguments)], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout) if "--json" in arguments else done.stdout


def test_format_1_reads_and_is_what_is_written():
    assert (GOOD.ok, GOOD.seconds, GOOD.knobs["order"], CRASHED.outcome) == (True, 1.6e-05, "rows", "crash")
    assert [each.to_json() for each in (GOOD, CRASHED, TRACED)] == list(
        map(json.loads, FIXTURE.read_text().splitlines())
    )
    assert "T.unroll(8)" in stock_trace.replay(TRACED.trace, ts.workload(TRACED.workload)).mod.script()


def test_a_later_format_is_refused_and_later_fields_are_not(logs):
    logs.mkdir()
    (path := logs / "a.jsonl").write_bytes(b"\xef\xbb\xbf" + json.dumps(GOOD.to_json() | {"new": 1}).encode() + b"\r\n")
    assert list(Store().records(GOOD.workload)) == [GOOD]
    path.write_text(json.dumps(GOOD.to_json() | {"format": 2}))
    with pytest.raises(ts.LogError, match=r"Line 1 of .* format 2"):
        list(Store().records())


@pytest.mark.parametrize(
    "line",
    [
        b"\x00\xff\xfe",
        b"[1, 2]",
        b'{"a":' * 100_000 + b"}",
        *(
            json.dumps(GOOD.to_json() | change).encode()
            for change in (
                {"seconds": float("nan")},
                {"seconds": -1},
                {"seconds": "1"},
                {"knobs": {"rows": [1]}},
                {"target": {"kind": "../up"}},
                {"workload": "../up:m=1"},
                {"time": "noon"},
                {"drift": 0},
                {"samples": ["1"]},
                {"target": {"kind": ["cpu"]}},
                {"details": {"deep": json.loads("[" * 500 + "]" * 500)}},
            )
        ),
    ],
    ids=lambda line: str(len(line)),
)
def test_a_damaged_line_is_skipped_with_a_warning(logs, line):
    logs.mkdir()
    (logs / "a.jsonl").write_bytes(line + b"\n" + GOOD.to_line())
    with pytest.warns(UserWarning, match="Skipped line 1"):
        assert list(Store().records()) == [GOOD]


@pytest.mark.parametrize(
    "step",
    [
        ["Annotate", ["l1", '"x"'], ["pragma_import_llvm"], []],
        ["TransformLayout", ["b0", '{"nodes": []}'], [0, 0, None, False], []],
    ],
)
def test_a_trace_that_could_carry_code_is_not_replayed(step):
    with pytest.raises(ts.ScheduleError, match="could carry code"):
        stock_trace.replay([[*TRACED.trace[0], step], []], ts.workload(SMALL))


def test_only_this_machines_records_count_as_tuned(tmp_path):
    [record] = ts.tune(SMALL, trials=1, threads=1).records
    assert ts.build(SMALL, threads=1).origin == "tuned"
    foreign = [
        dataclasses.replace(record, target=record.target | change)
        for change in ({"device": "another"}, {"threads": 7}, {"features": ["another"]})
    ]
    store = fill(tmp_path / "foreign", [*foreign, dataclasses.replace(record, tvm="0.26.0")])
    assert ts.build(SMALL, threads=1, logs=store.folder).origin == "transferred"
    with pytest.raises(ts.TuningError, match="no tuned schedule"):
        ts.build(SMALL, threads=1, logs=store.folder, require="tuned")
    [fresh] = ts.tune(SMALL, trials=1, threads=1, logs=store.folder).records
    assert fresh.time > record.time and len(list(store.records())) == 5


def test_finding_the_fastest_parses_few_lines(logs, monkeypatch):
    logs.mkdir()
    lines = [each.to_line() for each in (*timed(3000), *timed(3000, workload="matmul:m=1,n=1,k=1"))]
    (logs / "a.jsonl").write_bytes(b"".join(reversed(lines)))
    parsed, parse = [], Record.from_line
    monkeypatch.setattr(Record, "from_line", lambda line: parsed.append(line) or parse(line))
    assert Store().fastest(GOOD.workload, lambda record: record.knobs["rows"] > 0).seconds == 2
    assert len(parsed) < 1000


def test_list_merge_and_prune(logs, tmp_path):
    fill(logs, [*timed(10), CRASHED])
    other = fill(tmp_path / "other", [*timed(10)[:4], TRACED])
    assert command("merge", other.folder, "--json") == {"added": 1, "duplicates": 4}
    assert command("merge", other.folder, logs, "--json")["added"] == 0
    listed = command("--json")
    assert [(each["trials"], each["failures"], each["best"]["seconds"]) for each in listed] == [
        (11, 1, 1),
        (1, 0, 2e-6),
    ]
    assert "Example CPU" in command("list") and "Example CPU" in command("--logs", other.folder, "list")

    [path] = Store().paths()
    path.write_bytes(path.read_bytes() + b'{"torn')
    with pytest.warns(UserWarning, match="torn"):
        assert command("prune", "--keep=3", "--dry-run", "--json") == {"kept": 4, "removed": 9}
        assert command("prune", "--keep=3", "--json") == {"kept": 4, "removed": 9}
    assert sorted(record.seconds for record in Store().records()) == [2e-6, 1, 2, 3]
    assert list(logs.iterdir()) == [path]
    with pytest.raises(ts.LogError, match="no log"):
        command("merge", tmp_path / "absent")


def test_records_of_an_unknown_kind_of_target_are_listed_merged_and_never_pruned(logs, tmp_path):
    later = [dataclasses.replace(each, target={"kind": "rocm"}) for each in (*timed(3), CRASHED)]
    assert command("merge", fill(tmp_path / "other", later).folder, "--json")["added"] == 4
    assert command("prune", "--keep=1", "--json") == {"kept": 4, "removed": 0}
    assert list(Store().records()) == later and "rocm" in command("list")


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("database.json", "{}", "has no .jsonl files"),
        ("inner/a.jsonl", "", "Did you mean .*inner"),
        ("a.jsonl", '[0, "from another tuner"]', "No line of .* is a tilescout record"),
        ("a.jsonl", "", "is an empty log"),
    ],
)
def test_a_merge_that_can_read_nothing_says_why(tmp_path, name, text, reason):
    (tmp_path / "other" / name).parent.mkdir(parents=True)
    (tmp_path / "other" / name).write_text(text)
    with pytest.raises(ts.LogError, match=reason):
        command("merge", tmp_path / "other")
    with pytest.warns(UserWarning) as caught:
        assert command("merge", tmp_path / "other", FIXTURE, "--json")["added"] == 3
    assert any(re.search(reason, str(each.message)) for each in caught)


def test_a_locked_log_is_used_only_through_its_descriptor(logs, monkeypatch):
    """NFS locks only descriptors that can write, and SMB refuses every other descriptor of a locked file."""
    held, flock, open_path = [], fcntl.flock, Path.open

    def lock(file, operation):
        assert file.writable()
        flock(file, operation)
        held.append(file)

    def open_unless_locked(path, *arguments, **options):
        assert not [file for file in held if not file.closed and Path(file.name) == path]
        return open_path(path, *arguments, **options)

    monkeypatch.setattr(fcntl, "flock", lock)
    monkeypatch.setattr(Path, "open", open_unless_locked)
    writer, seen = LogWriter(Store(), GOOD.workload, "cpu"), []
    fill(logs, timed(3))
    assert writer.append(CRASHED, lambda added: seen.extend(added) or True) and seen == timed(3)
    assert upkeep.prune(Store(), 1) == {"kept": 1, "removed": 3}
    assert upkeep.merge([FIXTURE], Store())["added"] == 3


def test_a_reader_waits_for_a_lock_that_keeps_it_out(logs, monkeypatch):
    operations = []

    class LockedElsewhere(io.FileIO):
        def readinto(self, buffer):
            if operations[-1:] != [fcntl.LOCK_SH]:
                raise PermissionError(errno.EACCES, "Permission denied")
            return super().readinto(buffer)

    fill(logs, timed(3))
    monkeypatch.setattr(fcntl, "flock", lambda file, operation: operations.append(operation))
    monkeypatch.setattr(Path, "open", lambda path, *_, **__: LockedElsewhere(path))
    assert list(Store().records()) == timed(3) and operations[-1] == fcntl.LOCK_UN


def test_names_in_a_log_cannot_steer_the_terminal(logs, cli):
    name = "a\x1b]0;title\x07\x9b2J\u202eb"
    fill(
        logs,
        [dataclasses.replace(GOOD, family=name, workload=f"matmul:{name}", target={"kind": "cpu", "device": name})],
    )
    (logs / f"{name}.jsonl").write_text("torn")
    listed, refused = cli("logs"), cli("logs", "merge", name, status=2)
    for text in (listed.stdout, listed.stderr, refused.stderr):
        assert "a\ufffd]0;title\ufffd\ufffd2J\ufffdb" in text and text.replace("\n", "").isprintable()


def test_pruning_loses_nothing_that_a_job_is_writing(logs):
    kept = [dataclasses.replace(GOOD, family=f"family{number}") for number in range(150)]
    fill(logs, [CRASHED])
    writer = threading.Thread(target=fill, args=(logs, [each for record in kept for each in (record, CRASHED)]))
    writer.start()
    while writer.is_alive():
        upkeep.prune(Store(), 1)
    assert [record for record in Store().records() if record.ok] == kept


def test_a_folder_that_cannot_be_one(tmp_path):
    shutil.copy(FIXTURE, file := tmp_path / "file")
    with pytest.raises(ts.LogError, match="is a file"):
        ts.build(SMALL, logs=file)
    with pytest.raises(ts.LogError, match="Cannot write"):
        ts.tune(SMALL, threads=1, logs=file / "under")
