"""JAX transformations, PyTorch tensors and Equinox modules as inputs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import pcjax
from pcjax import InputError
from pcjax.models import adapters
from tests.support import toys
from tests.support.toys import KEY

CLEAN, LABELS = toys.make_clouds(2), np.zeros(2, int)


def shift_points(model, points, label, key):
  return points + 1e-3


def classify_by_mean(points):
  return points.mean(0)


CALLS = {
  "run": lambda x: pcjax.run(shift_points, classify_by_mean, x, LABELS, KEY).points,
  "score": lambda x: pcjax.score(classify_by_mean, x, x, LABELS),
  "evaluate": lambda x: pcjax.evaluate(classify_by_mean, x, LABELS, surrogate=None),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_batch_function_under_a_transformation_names_the_remedy(name):
  call = CALLS[name]
  for transformed in (
    jax.jit(call),
    jax.jit(lambda _: call(CLEAN)),
    jax.grad(call),
    lambda clouds: jax.vmap(call)(clouds[None]),
  ):
    with pytest.raises(InputError, match=r"Call them outside jax\.jit"):
      transformed(CLEAN)


def test_tensors_that_require_grad_give_the_results_of_arrays():
  torch = pytest.importorskip("torch")
  tensor = torch.tensor(CLEAN, requires_grad=True)
  np.testing.assert_array_equal(CALLS["run"](tensor), CALLS["run"](CLEAN))
  model = pcjax.as_classifier(classify_by_mean)
  np.testing.assert_allclose(model(tensor), CLEAN.mean(1), atol=1e-6)
  np.testing.assert_allclose(model(tensor.bfloat16()), CLEAN.mean(1), atol=1e-3)
  arguments = list(tensor), list(tensor), torch.tensor(LABELS)
  mask = torch.ones(2, 64, requires_grad=True)
  assert pcjax.score(classify_by_mean, *arguments, mask=mask) == CALLS["score"](CLEAN)
  for clean, array in ((tensor, CLEAN), (tensor[0], CLEAN[0])):
    actual, expected = (pcjax.show(model, c, c + 0.1) for c in (clean, array))
    assert actual._repr_html_() == expected._repr_html_()
  solids = (pcjax.patches.solid(c[0], c[1]) for c in (tensor, CLEAN))
  np.testing.assert_array_equal(*(solid.vertices for solid in solids))


def create_equinox_model(seed):
  equinox = pytest.importorskip("equinox")
  layers = equinox.nn
  mlp = layers.MLP(64 * 3, 4, 8, 1, key=jax.random.key(seed))
  return layers.Sequential([layers.Lambda(jnp.ravel), layers.Dropout(0.5), mlp])


def test_an_equinox_model_works_eagerly_and_then_under_filter_jit():
  equinox = pytest.importorskip("equinox")

  def compute_logits(model):
    return adapters.coerce_model(model, 64)(CLEAN[0])

  for seed, call in enumerate([compute_logits, equinox.filter_jit(compute_logits)] * 2):
    model = create_equinox_model(seed)
    np.testing.assert_allclose(call(model), model[2](CLEAN[0].ravel()), atol=1e-5)


def test_a_stateful_equinox_model_names_the_remedy():
  equinox = pytest.importorskip("equinox")
  model, _ = equinox.nn.make_with_state(equinox.nn.BatchNorm)(3, "b", mode="batch")
  with pytest.raises(InputError, match=r"'state'.*lambda points"):
    pcjax.as_classifier(model)


def test_only_the_non_array_leaves_of_a_pytree_cause_recompilation():
  def apply(weights, activation, scale, points):
    return scale * activation(points @ weights).mean(0)

  def get_structure(weight, activation, scale):
    model = Partial(apply, jnp.full((3, 2), weight), activation, scale)
    classifier = adapters.coerce_model(model, 64)
    np.testing.assert_allclose(classifier(CLEAN[0]), model(CLEAN[0]), atol=1e-5)
    return jax.tree.structure(classifier)

  reference = get_structure(1.0, jnp.sin, 2.0)
  assert get_structure(3.0, jnp.sin, 2.0) == reference
  assert get_structure(1.0, jnp.cos, 2.0) != reference
  assert get_structure(1.0, jnp.sin, 4.0) != reference
