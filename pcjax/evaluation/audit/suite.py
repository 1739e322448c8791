"""The suite's budgets and attacks, and the worst case of one cloud under them.

Other budgets or attacks need a new `VERSION`. Any other change to a result, in the
attacks that the suite calls too, needs a new `REVISION`.
"""

import enum
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from pcjax import attacks
from pcjax.attacks import Goal, Reuse, losses, saliency
from pcjax.attacks.eot import sample_logits
from pcjax.attacks.incremental import RECOMPUTED_COUNT, is_incremental
from pcjax.attacks.logit_scale import normalize_logits
from pcjax.attacks.methods.sparse import (
  DEFAULT_STEPS,
  INCREMENTAL,
  INITIAL_SUPPORT_FACTOR,
  search_sparse_perturbation,
)
from pcjax.evaluation.prediction import is_correct
from pcjax.geometry import linalg
from pcjax.geometry.masking import refill
from pcjax.models.classifier import Classifier
from pcjax.types import Cloud, Label, Mask

VERSION = 1
REVISION = 3  # A summary without `suite_revision` is of revision 1.
EPSILONS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.18)  # On any number of points.
POINT_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128)  # Removed, or moved within the last ε.
ATTACKS = ("dense", "sparse", "removal", "transfer")
BY_EPSILON, BY_POINTS = slice(len(EPSILONS)), slice(len(EPSILONS), None)

_STEP_COUNT = 100
_SUPPORT_FACTORS = (1.0, 16.0, 4.0, 64.0)  # Restarts: each ends with other points.
_INLIER_EPSILON = 0.05  # A larger one creates outliers, which a defense may remove.
_ALL_POINTS = 2**20
_BUDGETS = [(epsilon, _ALL_POINTS) for epsilon in EPSILONS]
_BUDGETS += [(EPSILONS[-1], point_count) for point_count in POINT_COUNTS]


class SuiteResult(NamedTuple):
  """The result for one cloud. A random model's accuracy is a fraction of its draws.

  The field names are keys of journal files.

  Attributes:
    clean: The accuracy on the clean cloud.
    accuracy: The minimum over attacks, at each of `EPSILONS` and then `POINT_COUNTS`.
    direct: The same without the transfer attack.
    attack: The index in `ATTACKS` of the attack that reached the minimum, or -1.
    points: For each curve, the cloud of lowest accuracy within the smallest budget.
    mask: Their remaining points.
    reach: The linearized decrease of the margin at the largest ε, over the margin.
  """

  clean: Float[Array, "*b"]
  accuracy: Float[Array, "*b budgets"]
  direct: Float[Array, "*b budgets"]
  attack: Int[Array, "*b budgets"]
  points: Float[Array, "*b 2 n 3"]
  mask: Bool[Array, "*b 2 n"]
  reach: Float[Array, "*b"]


class _Method(enum.IntEnum):
  FIXED_BUDGET = 0  # The search of `attacks.sparse`, using its whole budget.
  MINIMUM_NORM = 1  # `attacks.sparse` itself.
  IFGM = 2
  REMOVAL = 3
  TRANSFER = 4


class _Attempt(NamedTuple):
  budget_index: Any
  attack_index: Any
  epsilon: Any
  max_points: Any
  method: Any = _Method.FIXED_BUDGET
  support_factor: Any = 1.0


def _build_attempts(with_transfer: bool) -> _Attempt:
  """Returns all attempts as arrays, in descending order of each curve's budgets."""
  dense, sparse, removal, transfer = range(len(ATTACKS))
  attempts = []
  for index, (epsilon, max_points) in reversed(list(enumerate(_BUDGETS))):
    base = _Attempt(index, dense, epsilon, max_points)
    if max_points == _ALL_POINTS:
      attempts += [base, base._replace(method=_Method.IFGM)]
      if with_transfer:
        attempts.append(base._replace(attack_index=transfer, method=_Method.TRANSFER))
    else:
      replace = base._replace(attack_index=sparse)._replace
      attempts += [
        *(replace(support_factor=factor) for factor in _SUPPORT_FACTORS),
        replace(epsilon=_INLIER_EPSILON),
        replace(attack_index=removal, method=_Method.REMOVAL),
        replace(method=_Method.MINIMUM_NORM, support_factor=INITIAL_SUPPORT_FACTOR),
      ]
  arrays = _Attempt(*map(np.array, zip(*attempts, strict=True)))
  # With `jax_enable_x64`, float64 budgets would promote the clouds.
  return arrays._replace(
    epsilon=np.float32(arrays.epsilon), support_factor=np.float32(arrays.support_factor)
  )


def run_suite(
  model: Classifier,
  surrogate: Classifier | None,
  points: Cloud,
  label: Label,
  key: PRNGKeyArray,
) -> SuiteResult:
  """Lowers each kind of budget until no attack reduces the model's accuracy."""
  goal, (search_key, prediction_key) = Goal(label), jax.random.split(key)
  model = normalize_logits(model, points)
  radius = 1 if model.normalization == "unit_ball" else linalg.compute_radius(points)
  full_mask = jnp.ones(len(points), bool)

  def compute_accuracy(cloud: Cloud) -> Float[Array, ""]:
    logits = sample_logits(model, cloud, prediction_key)
    correct = jax.vmap(is_correct, (None, None, 0))(label, cloud, logits)
    return correct.mean(dtype=jnp.float32)

  def run_sparse(
    minimize_distortion: bool, attempt: _Attempt, key: PRNGKeyArray
  ) -> tuple[Cloud, Mask]:
    def search_cloud(reuse: Reuse) -> Cloud:
      return search_sparse_perturbation(
        model,
        goal,
        points,
        key,
        max_points=attempt.max_points,
        max_displacement=attempt.epsilon * radius,
        support_factor=attempt.support_factor,
        steps=DEFAULT_STEPS if minimize_distortion else _STEP_COUNT,
        minimize_distortion=minimize_distortion,
        reuse=reuse,
      ).points

    if not is_incremental(model):
      return search_cloud(Reuse()), full_mask
    # With more moved points than it recomputes, the incremental form misses successes.
    return jax.lax.cond(
      attempt.max_points <= RECOMPUTED_COUNT,
      lambda: search_cloud(INCREMENTAL),
      lambda: search_cloud(Reuse()),
    ), full_mask

  def run_ifgm(attempt: _Attempt, key: PRNGKeyArray) -> tuple[Cloud, Mask]:
    epsilon = attempt.epsilon * radius
    return attacks.ifgm(model, points, label, key, epsilon=epsilon).points, full_mask

  def run_removal(attempt: _Attempt, key: PRNGKeyArray) -> tuple[Cloud, Mask]:
    count = jnp.minimum(attempt.max_points, len(points) // 2)
    mask = saliency.drop_salient_points(model, goal, points, key, count, per_step=1)
    return refill(points, mask), mask

  def run_transfer(attempt: _Attempt, key: PRNGKeyArray) -> tuple[Cloud, Mask]:
    if surrogate is None:
      return points, full_mask
    options = {"epsilon": attempt.epsilon * radius, "steps": _STEP_COUNT}
    options |= {"max_chamfer": None, "max_hausdorff": None}
    return attacks.transfer(surrogate, points, label, key, **options).points, full_mask

  sparse_methods = (functools.partial(run_sparse, flag) for flag in (False, True))
  methods: list[Any] = [*sparse_methods, run_ifgm, run_removal, run_transfer]
  is_largest = np.isin(np.arange(len(_BUDGETS)), (len(EPSILONS) - 1, len(_BUDGETS) - 1))

  def run_attempt(
    result: SuiteResult, attempt: _Attempt, key: PRNGKeyArray
  ) -> SuiteResult:
    cloud, mask = jax.lax.switch(attempt.method, methods, attempt, key)
    return _update_result(result, attempt, cloud, mask, compute_accuracy(cloud))

  def run_if_useful(
    result: SuiteResult, inputs: tuple[_Attempt, Array]
  ) -> tuple[SuiteResult, None]:
    index = inputs[0].budget_index
    larger_budget_succeeded = jnp.roll(result.accuracy, -1)[index] < result.clean
    is_useful = jnp.asarray(is_largest)[index] | larger_budget_succeeded
    is_useful &= result.accuracy[index] > 0
    return jax.lax.cond(is_useful, run_attempt, lambda r, *_: r, result, *inputs), None

  clean_accuracy = compute_accuracy(points)
  margin_ratio = _compute_linearized_margin_ratio(model, goal, points, prediction_key)
  initial_result = SuiteResult(
    clean=clean_accuracy,
    accuracy=jnp.full(len(_BUDGETS), clean_accuracy),
    direct=jnp.full(len(_BUDGETS), clean_accuracy),
    attack=jnp.full(len(_BUDGETS), -1),
    points=jnp.stack([points, points]),
    mask=jnp.stack([full_mask, full_mask]),
    reach=margin_ratio * EPSILONS[-1] * radius,
  )
  attempts = _build_attempts(surrogate is not None)
  keys = jax.random.split(search_key, len(attempts.method))
  return jax.lax.scan(run_if_useful, initial_result, (attempts, keys))[0]


def _update_result(
  result: SuiteResult, attempt: _Attempt, cloud: Cloud, mask: Mask, accuracy: Array
) -> SuiteResult:
  """Records the `accuracy` on an attempt's `cloud` at every budget that admits it."""
  epsilons, point_counts = map(np.array, zip(*_BUDGETS, strict=True))
  is_within = attempt.epsilon <= epsilons.astype(np.float32)  # As in the attempts.
  is_within &= attempt.max_points <= point_counts
  is_within &= (attempt.method != _Method.REMOVAL) | (point_counts < _ALL_POINTS)
  is_direct = is_within & (attempt.method != _Method.TRANSFER)
  is_lower = is_within & (accuracy < result.accuracy)
  # Among clouds of equal accuracy, the one within a smaller budget is kept.
  is_best = jnp.stack(
    [
      (is_lower[curve] & (accuracy <= result.accuracy[curve].min())).any()
      for curve in (BY_EPSILON, BY_POINTS)
    ]
  )
  return result._replace(
    accuracy=jnp.where(is_lower, accuracy, result.accuracy),
    direct=jnp.minimum(result.direct, jnp.where(is_direct, accuracy, 1)),
    attack=jnp.where(is_lower, attempt.attack_index, result.attack),
    points=jnp.where(is_best[:, None, None], cloud, result.points),
    mask=jnp.where(is_best[:, None], mask, result.mask),
  )


def _compute_linearized_margin_ratio(
  model: Classifier, goal: Goal, points: Cloud, key: PRNGKeyArray
) -> Float[Array, ""]:
  """Returns the first-order fraction of the margin that unit displacements remove."""

  def compute_loss(cloud: Cloud) -> tuple[Array, Array]:
    logits = model.search(cloud, key)
    return losses.odds(logits, goal), goal.margin(logits)

  gradient, margin = jax.grad(compute_loss, has_aux=True)(points)
  return jnp.nan_to_num(linalg.safe_norm(gradient, -1).sum() / jnp.abs(margin))
