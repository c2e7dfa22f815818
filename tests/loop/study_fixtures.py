"""A study that takes a fraction of a second, on synthetic images."""

from dal3d.loop import Results, make_study, run_study

LEARNER = {"name": "fashion_cnn", "channels": 1, "hidden": 8, "batch_size": 8, "steps": 3}
BALD = {"select": "top_k", "score": "bald", "passes": 3}
REGION_TABLES = {
    "learner": {"name": "patch_mlp", "sensor": "kitti", "width": 64, "hidden": 8, "steps": 2},
    "start": {"size": 1000},
    "query": {"size": 1000, "cost": "points", "region_size": 2, "propagate": False},
    "stop": {"rounds": 1},
    "strategies": {"default": {}},
}


def make_study_tables(images, **overrides):
    return {
        "seeds": 1,
        "data": {"folder": str(images)},
        "split": {"by": "published", "test": "test"},
        "learner": LEARNER,
        "start": {"size": 6},
        "query": {"size": 4},
        "stop": {"rounds": 2},
        "strategies": {"random": {}, "bald": BALD},
    } | overrides


def run_small_study(images, directory, **overrides):
    """Run the study on `images` with the tables in `overrides`, and return `read_outcome`."""
    run_study(
        make_study(make_study_tables(images, **overrides)), directory, progress=False, device="cpu"
    ).close()
    return read_outcome(directory)


def read_outcome(directory):
    """Return the picks, rounds and stop reason of each run in `directory`, by strategy and seed."""
    with Results(directory) as results:
        return {
            (run.name, run.seed): {
                "picks": results.picks(run),
                "frames": [record.frames for record in results.rounds(run)],
                "models": [record.models for record in results.rounds(run)],
                "metrics": [repr(record.metrics) for record in results.rounds(run)],
                "stopped": run.stopped,
            }
            for run in results.get_runs()
        }
