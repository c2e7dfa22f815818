import dataclasses

import pytest
import safetensors.torch
import torch

from dal3d import Scores
from tests.scoring.helpers import NamedDataset, make_segmenter, randn, score_pool


@pytest.fixture(scope="module")
def scores():
    return score_pool(
        make_segmenter(), NamedDataset(randn(4, 5, 3, 6), broken={1}), maps=True, on_error="skip"
    )


def test_safetensors_round_trip_preserves_all_fields(scores, tmp_path):
    scores.save(tmp_path / "new" / "scores.safetensors")
    loaded = Scores.load(tmp_path / "new" / "scores.safetensors")
    torch.testing.assert_close(loaded.to_columns(), scores.to_columns(), rtol=0, atol=0)
    torch.testing.assert_close(loaded.maps, scores.maps, rtol=0, atol=0)
    for name in ("ids", "failed", "plan", "settings"):
        assert getattr(loaded, name) == getattr(scores, name)
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["scores.safetensors"]


@pytest.mark.parametrize("name", ["scores.safetensors", "scores.csv"])
@pytest.mark.parametrize(
    "ids", [[], [0, 5, 12], ["000007", "000008"], ["=A1", "'q", 'é, "x"', "-1"]]
)
def test_ids_and_values_round_trip(ids, name, tmp_path):
    values = randn(len(ids)) * 1e-5
    Scores(ids, values).save(tmp_path / name)
    loaded = Scores.load(tmp_path / name)
    assert loaded.ids == ids
    assert torch.equal(loaded.values, values)


def test_csv_lists_components_and_errors(tmp_path):
    scores = Scores(
        ["a", "=1+1"],
        torch.tensor([0.1, 2.5]),
        components={"bald": torch.tensor([1.0, 2]), "total_variance": torch.tensor([3.0, 4])},
        box_count=torch.tensor([7, 0]),
        failed={"c": "truncated"},
    )
    scores.to_csv(tmp_path / "scores.csv")
    assert (tmp_path / "scores.csv").read_text().splitlines() == [
        "id,score,bald,total_variance,box_count,error",
        "a,0.1,1.0,3.0,7,",
        "'=1+1,2.5,2.0,4.0,0,",
        "c,,,,,truncated",
    ]
    assert Scores.load(tmp_path / "scores.csv").ids == ["a", "=1+1"]


def test_load_accepts_spreadsheet_csv(tmp_path):
    (tmp_path / "s.csv").write_bytes(b'\xef\xbb\xbfScore , ID,\r\n"1.5",a,\r\n,,\r\n\r\n2E-1, b ,')
    loaded = Scores.load(tmp_path / "s.csv")
    assert (loaded.ids, loaded.values.tolist()) == (["a", "b"], pytest.approx([1.5, 0.2]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "header"),
        ("id;score\na;1.5\nb;1,5", "line 3.*thousands"),
        ("id;score\na;1\nb;1,500", "line 3.*thousands"),
        ("id,score,score\na,1,9", "column score 2 times"),
        ("a,1\nid,score\nb,2", "above its header"),
        ("sep=,\nRound 3\nid,score\na,", "line 4"),
        ("id,score\na,1\nb,1,5", "line 3"),
        ("id,score\na,high", "line 2"),
        ("id,score\na,nan", "line 2"),
        ("id,score\n,1", "line 2"),
    ],
)
def test_malformed_csv_reports_line(text, message, tmp_path):
    (tmp_path / "s.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        Scores.load(tmp_path / "s.csv")


@pytest.mark.parametrize(
    "content",
    [
        b"id,score,error\na,0.25,\nb,9.5,0.2\nc,,truncated\n",
        b"id;score\na;0,25\nb;9,5\n",
        b'id,score\na,"0,25"\nb,"9,5"\n',
        b"sep=;\nid;score\na;0.25\nb;9.5\n",
        b"Round 3; night, rain,\n\nid,score\na,0.25\nb,9.5\n",
        "id\tscore\r\na\t0.25\r\nb\t9.5\r\n".encode("utf-16"),
    ],
)
def test_load_accepts_spreadsheet_variants(content, tmp_path):
    (tmp_path / "s.csv").write_bytes(content)
    loaded = Scores.load(tmp_path / "s.csv")
    assert (loaded.ids, loaded.values.tolist()) == (["a", "b"], [0.25, 9.5])


def test_csv_keeps_reasons(tmp_path):
    reasons = ["=Car at x=1.0, y=2.0 m", ""]
    Scores(["a", "b"], torch.ones(2), reasons=reasons).save(tmp_path / "s.csv")
    assert "'=Car" in (tmp_path / "s.csv").read_text()
    assert Scores.load(tmp_path / "s.csv").reasons == reasons


def test_load_reads_version_1(tmp_path):
    text = b'{"ids": ["a"], "failed": [[3, "why"]], "plan": "tape", "settings": {}}'
    stored = {"values": torch.ones(1), "text": torch.tensor(list(text), dtype=torch.uint8)}
    safetensors.torch.save_file(stored, tmp_path / "1", {"dal3d": "scores", "version": "1"})
    loaded = Scores.load(tmp_path / "1")
    assert (loaded.ids, loaded.values.tolist(), loaded.failed) == (["a"], [1.0], {3: "why"})


def test_load_rejects_foreign_and_truncated_files(scores, tmp_path):
    path = tmp_path / "file"
    safetensors.torch.save_file({"x": torch.ones(1)}, path, {"dal3d": "scores", "version": "3"})
    with pytest.raises(ValueError, match="upgrade dal3d"):
        Scores.load(path)
    safetensors.torch.save_file({"x": torch.ones(1)}, path)
    with pytest.raises(ValueError, match="holds no dal3d scores"):
        Scores.load(path)
    scores.save(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="truncated"):
        Scores.load(path)
    with pytest.raises(FileNotFoundError):
        Scores.load(tmp_path / "missing")


def test_failed_save_keeps_old_file(scores, tmp_path):
    scores.to_csv(tmp_path / "s.csv")
    uneven = {"a": torch.ones(3), "b": torch.ones(1)}
    with pytest.raises(ValueError, match="zip"):
        dataclasses.replace(scores, components=uneven).to_csv(tmp_path / "s.csv")
    assert Scores.load(tmp_path / "s.csv").ids == scores.ids
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"id,score\na,1\na,2\n", "'a' is repeated"),
        (b"id,score\n\xe9,1\n", "CSV UTF-8"),
        (b"id,score\na,1\nb,2\nTotal,3\n", "row of sums"),
    ],
)
def test_invalid_csv_error_names_file(content, message, tmp_path):
    (tmp_path / "s.csv").write_bytes(content)
    with pytest.raises(ValueError, match=rf"s\.csv .*{message}"):
        Scores.load(tmp_path / "s.csv")


@pytest.mark.parametrize("damage", [{"ids": [None]}, {"components": {"bald": torch.ones(2)}}])
def test_corrupt_file_error_names_file(damage, tmp_path):
    Scores(**{"ids": ["a"], "values": torch.ones(1)} | damage).save(tmp_path / "s")
    with pytest.raises(ValueError, match="s is damaged"):
        Scores.load(tmp_path / "s")


def test_csv_header_ignores_case_and_spaces(tmp_path):
    (tmp_path / "s.csv").write_text("Id,Score,Box Count\na,0.5,3\n")
    assert Scores.load(tmp_path / "s.csv").box_count.tolist() == [3]
