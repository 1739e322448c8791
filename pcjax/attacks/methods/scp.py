"""SCP: sparse and cooperative perturbation."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from pcjax.attacks.base import define_attack
from pcjax.attacks.carlini_wagner import run_carlini_wagner
from pcjax.attacks.criteria import Goal
from pcjax.attacks.methods.scp_selection import Selection, choose_points
from pcjax.attacks.options import Budget, Count, MaybeCount, Scalar, Steps
from pcjax.attacks.result import FinalCloud
from pcjax.attacks.reuse import Reuse
from pcjax.attacks.spec import AttackSpec
from pcjax.geometry import distances, linalg
from pcjax.models.classifier import Classifier
from pcjax.types import Cloud

_REUSE = Reuse(refresh_interval=50, max_drift=0.015)


@define_attack(AttackSpec("sparse", "move_some", "published"), normalized_logits=True)
def scp(
  model: Classifier,
  goal: Goal,
  points: Cloud,
  key: PRNGKeyArray,
  *,
  epsilon: Budget = None,
  max_points: Count = 256,
  start_points: Count = 32,
  candidates: Count = 256,
  selection: Selection = "hessian",
  tolerance: Scalar = 0.05,
  rounds: Count = 10,
  steps: Steps = 500,
  patience: MaybeCount = 100,
  evaluation_interval: Count = 8,
  learning_rate: Scalar = 0.01,
  confidence: Scalar = 0.0,
  l2_weight: Scalar = 0.0,
  chamfer_weight: Scalar = 500.0,
  hausdorff_weight: Scalar = 5.0,
  raw_logits: bool = False,
) -> FinalCloud:
  """SCP: moves a few points on which the loss is jointly convex, by a minimum distance.

  From "Less Is More: Sparse and Cooperative Perturbation for Point Cloud Attacks".

  Args:
    start_points: The initial maximum number of moved points. The number doubles after
      each round until one succeeds.
    candidates: The number of points of largest gradient that take the Schur test.
    selection: `hessian` tests the cross-entropy's Hessian, and `gauss_newton` its
      Gauss-Newton part, as does `hessian` on a model without second derivatives.
      `literal` follows the paper's text: the negative cross-entropy, with an absolute
      `tolerance`. `gradient` and `random` run no test, and are the controls.
    tolerance: The Schur test's tolerance, relative to the largest entry in the
      Hessian's rows that were computed, 32 points at a time.
    rounds: The number of rounds of the binary search on the distance's weight.
    patience: A round stops if it improves by under 1% in this many steps. With None,
      it takes all its steps.
    evaluation_interval: The maximum number of steps per evaluation of the model, which
      is linearized in between. With 1, every step is a full pass, as in the paper.
    confidence: The margin, in normalized logits, at which the hinge loss reaches zero.
    l2_weight: The weight in the distance of the perturbation's Frobenius norm.
    chamfer_weight: The weight in the distance of CD.
    hausdorff_weight: The weight in the distance of HD.
    raw_logits: Do not normalize the logits, as in the paper. The result then depends
      on the model's temperature.
  """
  selection_key, search_key = jax.random.split(key)
  ranking, accepted_count = choose_points(
    model,
    goal,
    points,
    selection_key,
    candidates=candidates,
    limit=min(start_points, max_points),
    selection=selection,
    tolerance=tolerance,
  )
  indices = ranking[:max_points]

  def compute_distance(cloud: Cloud) -> Float[Array, ""]:
    cd, hd = distances.chamfer_and_hausdorff(
      cloud, points, rows=indices, approximate=True, expected_count=start_points
    )
    l2 = linalg.safe_norm(cloud - points)
    return l2_weight * l2 + chamfer_weight * cd + hausdorff_weight * hd

  reuse = _REUSE._replace(evaluation_interval=evaluation_interval)
  return run_carlini_wagner(
    model,
    goal,
    points,
    search_key,
    indices=indices,
    count_active=lambda failures: jnp.maximum(accepted_count, 1) * 2.0**failures,
    compute_distance=compute_distance,
    optimizer=optax.adam(learning_rate),
    rounds=rounds,
    steps=steps,
    patience=patience,
    reuse=reuse if reuse.is_linearized else Reuse(),
    confidence=confidence,
    epsilon=epsilon,
  )
