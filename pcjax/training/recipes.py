"""The configuration of a training run."""

import dataclasses
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from pcjax.training.objectives import Classification, Reconstruction


class Stage(NamedTuple):
  """Consecutive epochs with the same point fraction.

  Attributes:
    point_fraction: The fraction of each cloud's points, or patches, that is used.
    epochs: Passes over the training set.
    learning_rate: The initial learning rate.
  """

  point_fraction: float
  epochs: int
  learning_rate: float


@dataclasses.dataclass(frozen=True)
class Recipe:
  """An objective, a schedule and an optimizer.

  Attributes:
    objective: The loss, with its augmentation.
    stages: The schedule. Subsampled clouds cost less, so early stages may use them.
    batch_size: Clouds per update, over all devices.
    optimizer: `muon` updates the hidden kernels, and AdamW all other weights. `adam`
      and `sgd` (with momentum 0.9) add the decay to every gradient. In `muon` and
      `adamw` it is decoupled, and does not apply to vectors.
    weight_decay: The coefficient of the weight decay.
    decay: How each stage's rate falls to the next stage's, or to `final_rate`.
    final_rate: The rate at the end.
    warmup: The fraction of all steps over which the rate rises from zero.
    clip_norm: The largest norm of a gradient, if there is a limit.
    narrowest_muon_kernel: A kernel with a shorter side does not count as hidden.
    largest_muon_kernel: Nor does one with more entries, which is slow to orthogonalise.
  """

  objective: Classification | Reconstruction
  stages: tuple[Stage, ...]
  batch_size: int = 64
  optimizer: Literal["muon", "adamw", "adam", "sgd"] = "muon"
  weight_decay: float = 0.1
  decay: Literal["linear", "cosine", "constant"] = "linear"
  final_rate: float = 0.0
  warmup: float = 0.02
  clip_norm: float | None = None
  narrowest_muon_kernel: int = 64
  largest_muon_kernel: int = 256 * 1024

  def get_epoch_fractions(self) -> list[float]:
    """Returns the point fraction of each epoch."""
    return [stage.point_fraction for stage in self.stages for _ in range(stage.epochs)]

  def with_epochs(self, total: int) -> "Recipe":
    """Rescales the stages to `total` epochs. The last keeps at least one."""
    cumulative_epochs = np.cumsum(
      [0] + [stage.epochs for stage in reversed(self.stages)]
    )
    counts = np.diff(-(-cumulative_epochs * total // cumulative_epochs[-1]))[
      ::-1
    ].tolist()
    stages = zip(self.stages, counts, strict=True)
    kept = tuple(stage._replace(epochs=count) for stage, count in stages if count)
    first = kept[0]._replace(learning_rate=self.stages[0].learning_rate)
    return dataclasses.replace(self, stages=(first, *kept[1:]))

  def build_schedule(self, steps_per_epoch: int) -> optax.Schedule:
    """Returns the learning rate at each step."""
    starts = steps_per_epoch * np.cumsum([0] + [stage.epochs for stage in self.stages])
    rates = np.array([stage.learning_rate for stage in self.stages] + [self.final_rate])
    stages = np.arange(len(rates))

    def compute_rate(step: Any) -> jax.Array:
      stage, progress = jnp.divmod(jnp.interp(step, starts, stages), 1)
      decay_progress: Any = {
        "linear": progress,
        "cosine": (1 - jnp.cos(jnp.pi * progress)) / 2,
        "constant": 0,
      }[self.decay]
      warmup_factor = jnp.minimum(1, (step + 1) / max(1, self.warmup * starts[-1]))
      return warmup_factor * jnp.interp(stage + decay_progress, stages, rates)

    return compute_rate

  def build_optimizer(self, steps_per_epoch: int) -> optax.GradientTransformation:
    """Returns the optimizer, with its schedule."""
    rate, decay = self.build_schedule(steps_per_epoch), self.weight_decay
    clip = optax.clip_by_global_norm(self.clip_norm) if self.clip_norm else None
    if self.optimizer in ("adam", "sgd"):
      base = optax.adam(rate) if self.optimizer == "adam" else optax.sgd(rate, 0.9)
      update = optax.chain(optax.add_decayed_weights(decay), base)
    else:
      optimizers = {
        "hidden": optax.contrib.muon(rate, weight_decay=decay, consistent_rms=0.2),
        "other": optax.adamw(rate, weight_decay=decay),
        "vector": optax.adam(rate),
      }
      update = optax.partition(
        optimizers, lambda tree: jax.tree.map(self._classify_parameter, tree)
      )
    return optax.chain(clip or optax.identity(), update)

  def _classify_parameter(self, array: jax.Array) -> str:
    if array.ndim == 1:
      return "vector"
    is_wide = min(array.shape) >= self.narrowest_muon_kernel
    is_small = array.size <= self.largest_muon_kernel
    return "hidden" if self.optimizer == "muon" and is_wide and is_small else "other"
