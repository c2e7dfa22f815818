"""Stored files that dal3d reads: imported annotations, saved scores and checkpoints."""

import functools
import io
import zipfile

import safetensors.torch
import torch

from dal3d import Scores
from dal3d.data.labelling import read_return
from dal3d.learners import Model, load_checkpoint, make_learner, save_checkpoint
from tests.data.labelling import batch_fixtures
from tests.fuzz.corruption import (
    corrupt_bytes,
    corrupt_json,
    corrupt_text,
    try_read,
    vary_text_format,
)


@functools.cache
def create_batch(directory, tool):
    """Export one frame for `tool`; return the batch, an import path and valid label text."""
    batch = batch_fixtures.export_batch(tool, directory / tool, [None])
    label_path = batch_fixtures.write_box_labels(
        directory / tool / "out", tool, batch.frames[0].name, batch_fixtures.BOXES
    )
    (path := directory / f"{tool}-back" / label_path.name).parent.mkdir()
    return batch, path, label_path.read_text()


def fuzz_returns(rng, directory):
    batch, path, text = create_batch(directory, tool := rng.choice(batch_fixtures.BOX_TOOLS))
    if (choice := rng.random()) < 0.1:
        content = vary_text_format(rng, text).replace("Traffic\tcone", "Traffic cone")
    elif choice < 0.4:
        with zipfile.ZipFile(file := io.BytesIO(), "w", rng.choice((0, 8))) as archive:
            archive.writestr(zipfile.ZipInfo(path.name), text, archive.compression)
        path, content = path.with_name("labels.zip"), corrupt_bytes(rng, file.getvalue())
    elif choice < 0.7:
        content = corrupt_text(rng, text) if tool == "kitti" else corrupt_json(rng, text)
    else:
        content = corrupt_bytes(rng, text.encode())
    actual = try_read(lambda: read_return(path, batch), path, content)
    assert actual or choice >= 0.1
    for imported in actual or ():
        values = imported.boxes.values
        assert values.isfinite().all()
        assert (values[:, 3:6] > 0).all()
        assert set(imported.boxes.names) <= set(batch_fixtures.CLASSES)
        if choice < 0.4:  # A zip has checksums.
            assert imported.boxes.names == batch_fixtures.CLASSES
            assert (values - batch_fixtures.BOXES.values).abs().max() < 1e-5


@functools.cache
def create_scores_file(directory, suffix):
    maps, parts = [torch.ones(2)] * 3, dict.fromkeys("ab", torch.ones(3))
    scores = Scores(
        ["a", "b", "c"],
        torch.arange(3.0),
        None,
        parts,
        drives=list("dde"),
        maps=maps,
        failed={"f": "?"},
    )
    scores.save(path := directory / f"scores.{suffix}")
    return path, path.read_bytes()


def fuzz_scores(rng, directory):
    path, content = create_scores_file(directory, rng.choice(("csv", "safetensors")))
    if rng.random() < 0.5:
        content = corrupt_bytes(rng, content)
    elif path.suffix == ".csv":
        content = corrupt_text(rng, content.decode())
    else:
        tensors = safetensors.torch.load(content)
        text = corrupt_json(rng, tensors["text"].numpy().tobytes()).encode()
        tensors["text"] = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        content = safetensors.torch.save(tensors, {"dal3d": "scores", "version": "1"})
    actual = try_read(lambda: Scores.load(path), path, content)
    if actual is not None:
        assert isinstance(actual.ids, list)
        assert all(type(name) in (str, int) for name in actual.ids)
        assert len(set(actual.ids)) == len(actual.values)
        assert actual.maps is None or len(actual.maps) == len(actual)
        assert all(len(column) == len(actual) for column in actual.to_columns().values())


@functools.cache
def create_checkpoint(directory):
    learner = make_learner("fashion_cnn", "paper", channels=1, hidden=2, label_names=("a", "b"))
    save_checkpoint(Model(learner, learner.network()), path := directory / "model.safetensors")
    with safetensors.safe_open(path, "pt") as file:
        return path, path.read_bytes(), file.metadata()


def fuzz_checkpoints(rng, directory):
    path, content, metadata = create_checkpoint(directory)
    weights = safetensors.torch.load(content)
    if has_valid_weights := rng.random() < 0.5:
        corrupted = {key: corrupt_json(rng, text) for key, text in metadata.items()}
        content = safetensors.torch.save(weights, corrupted)
    else:
        content = corrupt_bytes(rng, content)
    actual = try_read(lambda: load_checkpoint(path, "cpu"), path, content)
    if actual is not None and has_valid_weights:
        assert all(torch.equal(t, weights[k]) for k, t in actual.network.state_dict().items())


TARGETS = {"returns": fuzz_returns, "scores": fuzz_scores, "checkpoints": fuzz_checkpoints}
