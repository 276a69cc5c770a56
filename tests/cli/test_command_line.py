import numpy as np

from tilescout.deploy import load

WORK = "matmul:m=16,n=48,k=32,const_b=1"


def test_tune_bench_export_and_load(cli, cli_process, tmp_path):
    assert "Run: tilescout tune" in cli("export", WORK, "--require", "tuned", status=2).stderr
    printed = cli_process("tune", WORK, "--trials", 3, "--threads", 1).stdout
    for expected in ("rows=", "GFLOP/s", "numpy", str(tmp_path / "logs")):
        assert expected.lower() in printed.lower()

    b = np.arange(32 * 48, dtype="f").reshape(32, 48)
    np.save(tmp_path / "b.npy", b)
    written = cli_process("export", WORK, "--threads", 1, "--bind", "b=b.npy", "-o", "layer.tsk", "--json").json
    assert (written["origin"], written["operands"]) == ("tuned", ["a"])
    np.testing.assert_array_equal(load(tmp_path / "layer.tsk")(np.eye(16, 32, dtype="f")), b[:16])


def test_targets_lists_every_kind(cli_process):
    assert {"cpu", "cpu:neon", "cuda:sm_90", "npu:wormhole"} <= {
        row["name"] for row in cli_process("targets", "--json").json
    }


def test_a_mistake_gives_one_message_and_status_2(cli_process):
    done = cli_process("tune", "matmul:m=8,n=8,kk=8", "--json", status=2)
    assert "Did you mean k?" in done.json["error"]
    assert len(done.stderr.splitlines()) == 1
