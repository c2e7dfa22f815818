import pytest

from dal3d.metrics import read_curves


@pytest.mark.parametrize(
    "text",
    [
        "strategy,labels,value\nbald,20,0.75\nbald,10,0.5\n",
        "\ufeffValue;Labels;Strategy\r\n0.75;20.0;BALD\r\n;;\r\n0.5;10; bald\r\n",
        "seed\tstrategy\tlabels\tvalue\n0\tbald\t10\t0.25\n1\tbald\t10\t0.75\n0\tbald\t20\t7.5E-1",
        "sep=;\nRound 3\nstrategy;labels;value\nbald;10;0,5\nbald;20,0;0,75\n",
    ],
)
def test_read_curves_accepts_spreadsheet_dialects(text, tmp_path):
    (tmp_path / "curves.csv").write_bytes(text.encode())
    assert read_curves(tmp_path / "curves.csv") == {"bald": ([10, 20], [0.5, 0.75])}


@pytest.mark.parametrize("row", ["bald;1.000;0.5", "bald;10;1,500", "bald;10;nan", ";10;0.5"])
def test_read_curves_rejects_ambiguous_rows(row, tmp_path):
    (tmp_path / "curves.csv").write_text(f"strategy;labels;value\n{row}")
    with pytest.raises(ValueError, match="line 2: expected"):
        read_curves(tmp_path / "curves.csv")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (",Total,30,1.25", "line 4: .*summary"),
        (",bald total,30,1.25", "line 4: .*summary"),
        ("Total,bald,10,1.25", "line 4: .*summary"),
        ("std,bald,10,0.01", "line 4: .*summary"),
        ('1,bald,10,0.5,"no end\n1,bald,20,0.5', "quotes"),
        ("1,bald,10\u00b2,0.5", "line 4: expected"),
        ("1,bald,10,1e999", "line 4: expected"),
        pytest.param(f"1,bald,{'9' * 400},0.5", "line 4: expected", id="long count"),
        pytest.param(f"1,bald,10,{'9' * 100_000}x", "line 4: expected", id="long value"),
    ],
)
def test_read_curves_rejects_summary_and_malformed_rows(rows, message, tmp_path):
    text = f"seed,strategy,labels,value,note\n0,bald,10,0.5\n0,bald,20,0.75\n{rows}"
    (tmp_path / "curves.csv").write_text(text, "utf-8")
    with pytest.raises(ValueError, match=message):
        read_curves(tmp_path / "curves.csv")


def test_read_curves_accepts_summary_words_in_names(tmp_path):
    rows = "sum,1,1\nsum,2,2\ntotal variance,1,1\ntotal variance,2,2\nfull,9,3"
    (tmp_path / "curves.csv").write_text(f"strategy,labels,value\n{rows}")
    assert list(read_curves(tmp_path / "curves.csv")) == ["sum", "total variance", "full"]
