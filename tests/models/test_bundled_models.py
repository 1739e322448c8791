"""The classifiers that ship with pcjax."""

import jax
import numpy as np
import pytest

import pcjax
from experiments.common import samplings
from pcjax.models import checkpoints, registry
from tests.support import toys

BUNDLED = list(checkpoints.list_bundled("classifier"))
ARCHITECTURES = [name for name in BUNDLED if name in registry.CLASSIFIERS]
MIN_ACCURACIES = {
  "pointnet": 0.89,
  "pointnet_at": 0.87,
  "dgcnn": 0.91,
  "pct": 0.905,
  "pointmlp": 0.905,
}
DEFAULT_MIN_ACCURACY = 0.90


@pytest.mark.usefixtures("quick_compile")
@pytest.mark.parametrize(
  "name",
  [
    pytest.param(name, marks=() if name == "pointnet" else pytest.mark.slow)
    for name in ARCHITECTURES
  ],
)
def test_both_forms_classify_the_sample_shapes(name, shapes):
  model = pcjax.load_model(name)
  logits = model(shapes.clouds)
  np.testing.assert_array_equal(logits.argmax(-1), shapes.labels)
  actual = jax.jit(type(model).search)(model, shapes.clouds[0])
  np.testing.assert_allclose(actual, logits[0], atol=0.05 * np.abs(logits[0]).max())


def test_classifier_adds_the_offset_to_the_early_feature(pointnet, shapes):
  cloud, get_intermediates = shapes.clouds[0], jax.jit(type(pointnet).inner)
  shape = pointnet.feature_shapes(cloud)["early"]
  offset = np.random.default_rng(0).random(shape, np.float32)
  plain, shifted = (
    get_intermediates(pointnet, cloud, None, x) for x in (0 * offset, offset)
  )
  np.testing.assert_allclose(plain["logits"], pointnet(shapes.clouds)[0], atol=0.2)
  np.testing.assert_allclose(shifted["early"], plain["early"] + offset, atol=1e-4)
  assert np.abs(shifted["logits"] - plain["logits"]).max() > 0.1


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.usefixtures("quick_compile")
def test_scp_and_cosa_succeed(name, shapes):
  model, cloud, label = pcjax.load_model(name), shapes.clouds[1], shapes.labels[1]
  # On PointConv, the Schur test accepts one point, and each failed round doubles that.
  rounds = 6 if name == "pointconv" else 3
  results = (
    pcjax.attacks.scp(
      model, cloud, label, toys.KEY, candidates=32, rounds=rounds, steps=100
    ),
    pcjax.attacks.cosa(
      model, cloud, label, toys.KEY, prior=pcjax.load_prior(), steps=200
    ),
  )
  for result in results:
    assert result.success
    assert model(result.points).argmax() == result.prediction != label


@pytest.fixture(scope="module")
def splits(shared):
  paths = shared / "data/modelnet40_uniform", shared / "data/modelnet40"
  return {
    split: samplings.load_standard_split(*paths, split)
    for split in ("validation", "test")
  }


@pytest.mark.slow
@pytest.mark.parametrize("name", BUNDLED)
def test_accuracy_equals_the_recorded_value(splits, name):
  # The validation split has a fifth as many clouds.
  split = "test" if name == "pointnet" else "validation"
  data = splits[split]
  accuracy = np.mean(pcjax.load_model(name)(data.clouds).argmax(-1) == data.labels)
  record = checkpoints.load_checkpoint(name, "classifier")[0]
  assert accuracy == pytest.approx(record[split]["accuracy"], abs=1e-3)
  minimum = MIN_ACCURACIES.get(name, DEFAULT_MIN_ACCURACY)
  assert min(accuracy, record["test"]["accuracy"]) >= minimum
