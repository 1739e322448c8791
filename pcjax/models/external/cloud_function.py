"""User code that takes a batch of clouds, as a JAX function of one cloud and a key."""

import concurrent.futures
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, PRNGKeyArray, UInt32

from pcjax.errors import InputError
from pcjax.models import normal_inputs
from pcjax.models.classifier import Classifier, ModelAccess
from pcjax.models.external import seeding
from pcjax.options import MaybeCount, validate_value
from pcjax.runtime.host_functions import HostFunction
from pcjax.types import Cloud

Batch = Float[np.ndarray, "b n channels"]
Outputs = Float[np.ndarray, "b *output"]
Seeds = UInt32[np.ndarray, " b"]

_RANDOM_MODEL_DRAWS = 4
_TOLERANCE = 1e-4  # Relative to the largest output. GPU kernels may reorder sums.


class CallError(InputError):
  """User code raised an exception on a probe."""


class CloudFunction(HostFunction):
  """The base class of wrapped models and purifiers, which detects how to call them.

  Attributes:
    description: The subject of error messages.
    max_rows: The largest batch that the code receives, if limited.
    min_rows: The smallest batch that it accepts. Smaller ones are padded.
    channel_count: 3, or 6 with normals.
    layout: The name of the input's arrangement, which a subclass interprets.
    uses_generators: Whether it draws from a global generator, which is then seeded.
    is_random: Whether it does so, or gives different outputs for the same input.
    has_gradient: Whether the subclass implements `record_forward` and `run_backward`.
  """

  description = "The model"

  def __init__(
    self, batch_size: int | None, worker: concurrent.futures.Executor | None = None
  ) -> None:
    super().__init__(worker)
    self.max_rows: int | None = validate_value("batch_size", batch_size, MaybeCount)
    self.batch_size = self.max_rows or self.batch_size
    self.min_rows, self.channel_count, self.layout = 1, 3, "channels_last"
    self.uses_generators = self.is_random = self.has_gradient = False
    self._output_shapes: dict[int, tuple[int, ...]] = {}

  @property
  def draws(self) -> int:
    """The default of `Classifier.draws`."""
    return _RANDOM_MODEL_DRAWS if self.is_random else 1

  def compute_outputs(self, clouds: Batch) -> Outputs:
    """Calls the user code once, on exactly this batch."""
    raise NotImplementedError

  def as_partial(self) -> Partial:
    """Returns the JAX function of `(points, key)`."""
    return Partial(_apply_with_key, self)

  def to_classifier(self, name: str, access: ModelAccess) -> Classifier:
    """Returns the `Classifier` whose logits are the outputs."""
    model = Classifier(
      self.as_partial(),
      twice_differentiable=False,
      name=name,
      draws=self.draws,
      access=access,
    )
    return normal_inputs.add_sources(model) if self.channel_count == 6 else model

  def run_forward(self, clouds: Batch, seeds: Seeds) -> Outputs:
    """Returns the outputs of any number of clouds."""
    parts = []
    for rows in self.split_rows(len(clouds)):
      with self.seed_call(seeds[rows]):
        outputs = self.compute_outputs(self.pad_batch(clouds[rows]))
      parts.append(outputs[: len(seeds[rows])])
    return np.concatenate(parts, dtype=np.float32)

  def split_rows(self, row_count: int) -> Iterator[slice]:
    """Yields the rows of each call."""
    size = self.max_rows or row_count
    return (slice(start, start + size) for start in range(0, row_count, size))

  def pad_batch[T](self, clouds: T) -> T:
    """Returns a new array or tensor with at least `min_rows` clouds, by repetition."""
    array: Any = clouds
    return array[[i % len(array) for i in range(max(len(array), self.min_rows))]]

  def seed_call(self, seeds: Seeds) -> contextlib.AbstractContextManager[None]:
    """Returns the context of one call, for the clouds that have `seeds`."""
    if not self.uses_generators:
      return contextlib.nullcontext()
    return seeding.seed_generators(int(seeds.sum(dtype=np.uint32)))

  def get_output_shape(self, num_points: int) -> tuple[int, ...]:
    """Returns the shape of one cloud's output, and rejects an unsupported size."""
    if num_points not in self._output_shapes:
      outputs = self.run_on_worker(self.probe, self.make_probes(num_points, 0))
      self._output_shapes[num_points] = outputs.shape[1:]
    return self._output_shapes[num_points]

  def make_probes(self, num_points: int, *indices: int) -> Batch:
    """Returns a fixed cloud for each index. They differ in size and proportions."""
    probes = []
    for index in indices:
      generator = np.random.default_rng(index)
      scales = generator.uniform(0.2, 0.55, self.channel_count)
      probes.append(scales * generator.uniform(-1, 1, (num_points, self.channel_count)))
    return np.array(probes, np.float32)

  def probe(self, clouds: Batch) -> Outputs:
    """Returns the outputs under a fixed seed. An exception becomes a `CallError`."""
    batch = self.pad_batch(clouds)
    try:
      with seeding.seed_generators(0):
        return self.compute_outputs(batch)[: len(clouds)]
    except InputError:
      raise
    except Exception as error:  # User code may raise any type.
      raise CallError(
        f"{self.description} fails on {self.describe_batch(batch)} "
        f"({summarize_exception(error)})."
      ) from error

  def describe_batch(self, clouds: Batch) -> str:
    """Returns how error messages name the input that the code receives for `clouds`."""
    shape = (clouds.mT if self.layout == "channels_first" else clouds).shape
    return f"a batch of shape {list(shape)}"

  def detect_input(
    self, num_points: int, layouts: Sequence[str], channel_counts: Sequence[int]
  ) -> None:
    """Sets the first channel count that works, its layout, and `min_rows`."""
    attempts = [
      functools.partial(self._detect_layout, num_points, layouts, channel_count)
      for channel_count in channel_counts
    ]
    _run_first_successful(attempts)

  def detect_randomness(self, num_points: int) -> tuple[bool, Outputs]:
    """Returns whether one call uses a global generator, and the call's outputs."""
    batch = self.pad_batch(self.make_probes(num_points, 0))
    with seeding.seed_generators(0):
      states = seeding.get_generator_states()
      outputs = self.compute_outputs(batch)
      return states != seeding.get_generator_states(), outputs[:1]

  def detect_behavior(self, num_points: int) -> None:
    """Detects randomness, and whether the clouds of a batch are independent."""
    self.uses_generators, outputs = self.detect_randomness(num_points)
    self._output_shapes[num_points] = outputs.shape[1:]
    is_repeatable = are_close(outputs, self.probe(self.make_probes(num_points, 0)))
    self.is_random = self.uses_generators or not is_repeatable
    try:
      first, second = (self.probe(self.make_probes(num_points, 0, i)) for i in (1, 2))
      is_batchable = not is_repeatable or are_close(first[0], second[0])
    except InputError:
      is_batchable = False
    # One generator serves a whole call, so a cloud's draws would depend on the others.
    if not is_batchable or (self.uses_generators and self.max_rows is None):
      self.max_rows = self.batch_size = 1

  def _detect_layout(
    self, num_points: int, layouts: Sequence[str], channel_count: int
  ) -> None:
    self.channel_count = channel_count
    min_rows, failures = {}, []
    for self.layout in layouts:
      # `squeeze()` fails on one cloud, and some code fixes the batch size.
      row_counts = dict.fromkeys((1, 2, self.max_rows or 1))
      try:
        min_rows[self.layout] = _run_first_successful(
          [functools.partial(self._try_min_rows, num_points, n) for n in row_counts]
        )
      except InputError as error:
        failures.append(error)
    if not min_rows:
      # Prefer the error of a layout in which the code ran, but with invalid outputs.
      for failure in failures:
        if not isinstance(failure, CallError):
          raise failure
      raise CallError(" ".join(map(str, failures))) from failures[0]
    if len(min_rows) > 1:
      self._require_equivalent_layouts(num_points, min_rows)
    self.layout, self.min_rows = next(iter(min_rows.items()))

  def _try_min_rows(self, num_points: int, min_rows: int) -> int:
    self.min_rows = min_rows
    self.probe(self.make_probes(num_points, 0))
    return min_rows

  def _require_equivalent_layouts(self, size: int, min_rows: dict[str, int]) -> None:
    changes = []
    for self.layout, self.min_rows in min_rows.items():
      first, second = (self.probe(self.make_probes(size, index)) for index in (0, 1))
      # The difference cancels additive noise, whose order depends on the layout.
      changes.append(first - second if first.shape == second.shape else first)
    if not are_close(changes[0], changes[1], tolerance=1e-3):
      raise InputError(
        f"{self.description} takes both [B, 3, N] and [B, N, 3], with different "
        "outputs: pass channels_first=True or False."
      )


def select_layouts(channels_first: bool | None) -> tuple[str, ...]:
  """Returns the dense layouts to try, for the public argument `channels_first`."""
  if channels_first is None:
    return "channels_first", "channels_last"
  is_first = validate_value("channels_first", channels_first, bool)
  return ("channels_first" if is_first else "channels_last",)


def are_close(first: Outputs, second: Outputs, tolerance: float = _TOLERANCE) -> bool:
  """Whether two outputs agree, within `tolerance` times the largest finite value."""
  scale = np.abs(first[np.isfinite(first)]).max(initial=0)
  return first.shape == second.shape and np.allclose(
    first, second, rtol=0, atol=tolerance * scale, equal_nan=True
  )


def summarize_exception(error: BaseException) -> str:
  """Returns the type and the start of the message of `error`, on one line."""
  return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


def _run_first_successful[T](attempts: Sequence[Callable[[], T]]) -> T:
  """Returns the first result. Without one, raises the first attempt's error."""
  failures = []
  for attempt in attempts:
    try:
      return attempt()
    except CallError as error:
      failures.append(error)
  raise failures[0]


def _apply_with_key(
  function: CloudFunction, points: Cloud, key: PRNGKeyArray | None
) -> Array:
  seed = jnp.uint32(0)
  if function.is_random:
    seed = jax.random.bits(jax.random.key(0) if key is None else key, (), jnp.uint32)
  return _apply_function(function, points, seed)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _apply_function(function: CloudFunction, points: Cloud, seed: Array) -> Array:
  shape = function.get_output_shape(len(points))
  return function.call_method("run_forward", "forward", shape, points, seed)


def _apply_forward_pass(
  function: CloudFunction, points: Cloud, seed: Array
) -> tuple[Array, tuple[Array, Array]]:
  if not function.has_gradient:
    raise InputError(f"{function.description} has no gradient.")
  shape = function.get_output_shape(len(points))
  outputs = function.call_method("record_forward", "forward", shape, points, seed)
  return outputs, (points, seed)


def _apply_backward_pass(
  function: CloudFunction, inputs: tuple[Array, Array], cotangent: Array
) -> tuple[Array, None]:
  points, seed = inputs
  arguments = points, seed, cotangent
  gradient = function.call_method("run_backward", "backward", points.shape, *arguments)
  return gradient.astype(points.dtype), None


_apply_function.defvjp(_apply_forward_pass, _apply_backward_pass)
