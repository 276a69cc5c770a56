import pytest

import tilescout as ts
from tilescout import tables

CLEAN = "op,m,scale\nmatmul,1024,0.5\nconv2d,,2\n"
CELLS = [{"op": "matmul", "m": "1024", "scale": "0.5"}, {"op": "conv2d", "scale": "2"}]


def read(tmp_path, content, encoding="utf-8"):
    path = tmp_path / "table.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
    return tables.read_table(path, ["op"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(tmp_path, encoding, newline):
    rows = read(tmp_path, CLEAN.replace("\n", newline), encoding)
    assert [(row.line, row.cells) for row in rows] == list(zip((2, 3), CELLS, strict=True))


@pytest.mark.parametrize(
    "content",
    [
        "sep=;\nOP;M;Scale\nmatmul;1.024;0,5\nconv2d;;2\n",
        "op\tm\tscale\nmatmul\t1\N{NO-BREAK SPACE}024\t0.5\nconv2d\tNA\t2",
        'Shapes, for the op team\n,,\nop, m, scale\nmatmul, "1,024", 0.5\n,,\n\n# later\nconv2d,NaN,2,,\n',
        ",Unnamed: 0,op,m,scale\n0,0,matmul,1024,0.5\n1,1,conv2d,,2\n",
        "op,m,scale\nmatmul,1024,0.5\nop,m,scale\nconv2d,,2\n",
        "Gr\xf6\xdfen\nop,m,scale\nmatmul,1024,0.5\nconv2d,,2\n".encode("cp1252"),
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    assert [row.cells for row in read(tmp_path, content)] == CELLS


def test_doubtful_rows_are_not_guessed(tmp_path):
    ambiguous, long = read(tmp_path, "op;m\nmatmul;1.000\nmatmul;1;2\n")
    assert "1.000 or 1000" in ambiguous.problem
    assert "3 cells" in long.problem
    assert read(tmp_path, "op,m\n#REF!,1\n")[0].cells == {"op": "#REF!", "m": "1"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("m,n\n1,2\n", "no header"),
        ("op,m,M\n", "line 1: the column m appears twice"),
        (b"PK\x03\x04\x14\x00\x00\x00", "not a text file"),
        pytest.param(b"x" * (tables.MOST_FILE_BYTES + 1), "too large", id="large"),
    ],
)
def test_files_that_are_no_table(tmp_path, content, message):
    with pytest.raises(ts.Error, match=message):
        read(tmp_path, content)


def test_lines_keep_their_numbers(tmp_path):
    path = tmp_path / "list.txt"
    path.write_bytes("# title\r\n\r\n first # note\r\nsecond".encode("utf-16"))
    assert tables.read_lines(path) == [(3, "first"), (4, "second")]
