"""A study's round on real frames, with one step of training. `random` scores nothing."""

from functools import partial

from dal3d.loop import GroundTruthOracle, Loop, Store, make_study


def run_round(loop):
    loop.ask()
    loop.collect()
    return loop.learn()


def test_round_without_training(compare, sample_data, tmp_path):
    """Pick 50 of 2,900 frames, train one step, save, and evaluate on 750."""
    strategies = {"greedy": {}, "top_k": {}, "random": {}}
    tables = {"start": {"size": 100}, "query": {"size": 50}, "strategies": strategies}
    tables |= {"data": {"folder": "kitti-objects-only"}, "learner": {"name": "frustum", "steps": 1}}
    study, methods = make_study(tables, sample_data), {}
    frames = study.data.open_frames(tmp_path)
    with Store(tmp_path) as store:
        store.add_frames(frames)
        store.add_held_out(0, study.split.assign_held_out(frames, 0, "test", lambda _: ()))
        for strategy in strategies:
            config = study.loop_configs[strategy]
            run = store.add_run(strategy, 0, config.to_settings())
            loop = Loop(store, run, config, frames, GroundTruthOracle(frames), device="cpu")
            run_round(loop)  # The initial set is not scored.
            methods[strategy] = partial(run_round, loop)
        compare("a round on 3,712 KITTI frames", methods)
