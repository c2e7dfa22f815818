import itertools

from dal3d.common.progress import make_progress_bar


def test_progress_bar_rarely_updates_off_terminal(capsys, monkeypatch):
    monkeypatch.setattr("tqdm.std.time", itertools.count(step=0.25).__next__)
    assert sum(make_progress_bar(range(20), "reading")) == 190
    assert capsys.readouterr().err.count("reading") == 2
