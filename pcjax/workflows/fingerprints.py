"""The fingerprint of a job that attacks a model."""

import hashlib
import importlib.metadata
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal
from jaxtyping import Array, Float

from pcjax.data.dataset import Dataset
from pcjax.models import normal_inputs
from pcjax.models.classifier import Classifier
from pcjax.storage import fingerprint
from pcjax.storage.fingerprint import compute_digest
from pcjax.storage.object_graph import format_value, hash_object_graph


def build_job_fingerprint(
  model: Classifier, data: Dataset, logits: Float[np.ndarray, "b classes"]
) -> dict[str, Any]:
  """Returns what `model`, `data` and the clean `logits` contribute to a fingerprint."""
  arrays = [data.clouds, data.labels, np.array(data.names), repr(data.frames)]
  sample_logits = np.nan_to_num(logits[:2, :16], posinf=0, neginf=0)
  return {
    **build_model_fingerprint(model, data.clouds.shape[1], "model"),
    "defense": model.defense and compute_digest(model.defense),  # It may hold a path.
    "data": compute_digest(arrays),
    "pcjax's version": importlib.metadata.version("pcjax"),
    "precision": [jnp.result_type(float).name, jax.config.jax_default_matmul_precision],
    fingerprint.APPROXIMATE_VALUES_KEY: sample_logits.tolist(),
  }


def build_model_fingerprint(
  model: Classifier, num_points: int, role: str
) -> dict[str, str | None]:
  """Returns the hashes of a model's weights, computation and source code.

  User code is traced, which resolves every constant and import that it depends on.
  pcjax's own networks are not, since their traces differ between kinds of device.
  """
  model = normal_inputs.omit_estimates(model)
  graph = hash_object_graph(model.exact)
  attributes = model.class_names, model.draws, model.twice_differentiable
  if graph.source_files is None:
    computation = graph.values
  else:
    computation = _hash_traces(normal_inputs.select_cloud(model, 0), num_points)
  return {
    role: compute_digest([model.exact, repr(attributes), computation]),
    f"{role}'s source code": graph.source_files,
  }


def _hash_traces(model: Classifier, num_points: int) -> str:
  def run_forward(model: Classifier, points: Array, key: Array) -> Any:
    return model.exact(points, key), model.inner(points, key)

  def run_backward(model: Classifier, points: Array, key: Array) -> Array:
    return jax.grad(lambda cloud: model.search(cloud, key).sum())(points)

  def hash_trace(function: Callable[..., Any]) -> str:
    points = jax.ShapeDtypeStruct((num_points, 3), jnp.float32)
    return _hash_jaxpr(jax.make_jaxpr(function)(model, points, jax.random.key(0)))

  forward_digest = hash_trace(run_forward)
  try:
    return forward_digest + hash_trace(run_backward)
  except Exception:  # A model need not be differentiable, and may raise anything.
    return forward_digest


def _hash_jaxpr(closed_jaxpr: Any) -> str:
  """Hashes a jaxpr with its constants and callbacks, which its printed form omits."""
  jaxpr = getattr(closed_jaxpr, "jaxpr", closed_jaxpr)
  indices: dict[Any, int] = {}

  def format_variable(variable: Any) -> str:
    if isinstance(variable, Literal):
      return compute_digest(variable.val)
    return f"{indices.setdefault(variable, len(indices))}:{variable.aval}"

  tokens = [compute_digest(getattr(closed_jaxpr, "consts", ()))]
  tokens += map(format_variable, (*jaxpr.constvars, *jaxpr.invars))
  for equation in jaxpr.eqns:
    tokens.append(equation.primitive.name)
    tokens += map(format_variable, (*equation.invars, *equation.outvars))
    for name, value in sorted(equation.params.items()):
      tokens += _format_parameter(name, value)
  tokens += map(format_variable, jaxpr.outvars)
  return hashlib.sha256(ascii(tokens).encode()).hexdigest()


def _format_parameter(name: str, value: Any) -> Iterator[str]:
  if hasattr(value, "eqns"):
    yield _hash_jaxpr(value)
  elif isinstance(value, tuple | list):
    yield f"{name}[{len(value)}]"
    for item in value:
      yield from _format_parameter(name, item)
  elif name == "callback":  # Python code that JAX cannot trace, such as PyTorch's.
    yield repr(hash_object_graph(value))
  # Custom derivative rules print their file's path; `run_backward` traces them.
  elif not callable(value) and not hasattr(value, "call_wrapped"):
    yield format_value(value)
