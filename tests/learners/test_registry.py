import pytest

from dal3d.data import SENSORS
from dal3d.learners import make_learner


@pytest.mark.parametrize("name", ["squeezesegv2", "salsanext"])
def test_paper_presets_follow_duong_et_al(name):
    learner = make_learner(name, "paper")
    recipe = learner.recipe
    assert (learner.sensor.beams, learner.width, len(learner.inputs)) == (64, 1024, 4)
    assert (recipe.steps, recipe.batch_size, recipe.period, recipe.patience) == (
        100_000,
        16,
        500,
        15,
    )
    assert (recipe.learning_rate, recipe.decay, recipe.weight_decay) == (0.01, 0.99, 1e-4)
    assert len(learner.augmentations) == 6
    assert recipe.dropout == (name == "salsanext")


@pytest.mark.parametrize("name", ["squeezesegv2", "salsanext"])
def test_settings_override_learner_and_recipe(name):
    learner = make_learner(name, sensor="nuscenes", inputs=["z"], learning_rate=1, crop=None)
    assert (learner.sensor, learner.inputs, learner.crop) == (SENSORS["nuscenes"], ("z",), None)
    assert learner.recipe.learning_rate == 1.0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "squeezeseg"}, "did you mean 'squeezesegv2'"),
        ({"preset": "large"}, "choices are small, paper"),
        ({"learnig_rate": 1}, "did you mean 'learning_rate'"),
        ({"steps": "many"}, "steps must be an integer, got 'many'"),
        ({"steps": True}, "steps must be an integer"),
        ({"steps": 0}, "steps must be above 0"),
        ({"learning_rate": float("nan")}, "learning_rate must be a number"),
        ({"optimizer": "lion"}, "'muon' or 'sgd'"),
        ({"inputs": "z"}, "inputs must be a list"),
        ({"inputs": ["depth"]}, "no input 'depth'"),
        ({"augmentations": ["cutpaste"]}, "did you mean 'cut_paste'"),
        ({"width": 1000}, "multiple of 16"),
        ({"lovasz": -1}, "lovasz must be 0 or more"),
        ({"sensor": {"beams": 40}}, "sensor lacks name, fov_up, fov_down"),
        (
            {"sensor": {"name": "a", "beams": 40, "fov_up": 5, "fov_down": -5, "elevations": [1]}},
            "elevations must have beams=40 angles, got 1",
        ),
    ],
)
def test_invalid_settings_raise_value_error(settings, message):
    with pytest.raises(ValueError, match=message):
        make_learner(**{"name": "salsanext"} | settings)
