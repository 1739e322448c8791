"""The behavior that all defenses share."""

import jax
import numpy as np
import pytest

from pcjax import InputError, defenses
from tests.support import toys
from tests.support.toys import KEY

CLOUDS = toys.make_clouds(3)


def test_fixed_size_model_receives_the_sample_repeated():
  received = defenses.srs(lambda points: points.reshape(192), drop=40)(CLOUDS[0], KEY)
  assert len(np.unique(received.reshape(64, 3), axis=0)) == 24
  with pytest.raises(InputError, match=r"256 points of 64.*output=fps"):
    defenses.dup_net(lambda points: points.reshape(192))(CLOUDS[0])


@pytest.mark.parametrize("name", defenses.DEFENSES)
def test_defended_logits_do_not_depend_on_the_batch(name):
  options = {"drop": 20} if name == "srs" else {}
  model = defenses.DEFENSES[name](toys.make_smooth_model(), **options)
  batched, single = model(CLOUDS, KEY), model(CLOUDS[1:2], KEY)
  assert single.shape == (1, toys.CLASSES)
  np.testing.assert_allclose(batched[1:2], single, atol=1e-5)


def test_defenses_compose_and_keep_the_model_metadata(pointnet):
  model = defenses.srs(defenses.sor(pointnet, alpha=2), drop=8)
  assert model.defense == "srs(drop=8, draws=4), then sor(k=2, alpha=2.0)"
  assert (model.class_names, model.draws) == (pointnet.class_names, 4)
  assert set(model.feature_shapes(CLOUDS[0])) == {"early", "embedding", "pointwise"}
  same = defenses.srs(defenses.sor(pointnet, alpha=2), drop=8)
  assert jax.tree.structure(model) == jax.tree.structure(same)  # So compiled once.


@pytest.mark.parametrize(
  ("defense", "options", "message"),
  [
    (defenses.srs, {"drop": -1}, "drop must be an integer"),
    (defenses.srs, {"draws": 0}, "draws must be an integer"),
    (defenses.sor, {"alpha": np.nan}, "alpha must be a finite"),
    (defenses.sor, {"k": 64}, "64 neighbors, but there are 64 points"),
    (defenses.sor, {"kk": 2}, "Did you mean 'k'"),
    (defenses.dup_net, {"output": "last"}, "Unknown output"),
    (defenses.dup_net, {"upsampler": "pu_net"}, "load_upsampler"),
  ],
)
def test_invalid_options_are_named(defense, options, message):
  with pytest.raises(InputError, match=message):
    defense(toys.make_smooth_model(), **options)(CLOUDS[0])


def test_user_defense_loads_by_import_path(run_cli, tmp_path):
  (tmp_path / "guard.py").write_text(
    "def squash(model, *, by=1.0):\n  return lambda points: model(points * by)\n"
  )
  command = "predict --limit=2 --defense=guard:squash --defense_options=by="
  assert "Accuracy: 100.0%" in run_cli(f"{command}1")
  assert "Accuracy: 0.0%" in run_cli(f"{command}0")
