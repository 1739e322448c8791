"""The training loop: data-parallel over devices and hosts, and resumable."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
import tqdm
from flax import nnx
from jax.sharding import PartitionSpec
from jaxtyping import Array, PRNGKeyArray

from pcjax.data.dataset import Dataset
from pcjax.errors import InputError
from pcjax.models import checkpoints, numerics
from pcjax.models.network import Network, freeze_for_inference, set_numerics
from pcjax.runtime import batching, distributed, hardware
from pcjax.storage import filesystem
from pcjax.training.recipes import Recipe

# The host may run this many steps ahead of an accelerator. A CPU gains nothing by it.
_MAX_PENDING_STEPS = 8


class _State(NamedTuple):
  params: Any
  statistics: Any
  optimizer_state: optax.OptState


def fit_network(
  network: Network,
  recipe: Recipe,
  training: Dataset,
  validation: Dataset,
  *,
  seed: int,
  state_directory: Path,
  other_samplings: Sequence[Dataset] = (),
  progress: bool = True,
) -> None:
  """Trains `network` in place, and leaves it in evaluation mode.

  Every epoch is stored under `state_directory`. If one exists, training resumes
  from it, and ends with the same weights as an uninterrupted run. Each epoch draws
  each shape from `training` or from the same row of one of `other_samplings`.
  """
  batch_size = min(recipe.batch_size, len(training))
  mesh = _build_mesh(batch_size)
  steps_per_epoch = len(training) // batch_size
  optimizer = recipe.build_optimizer(steps_per_epoch)
  params, statistics = nnx.state(network, nnx.Param), nnx.state(network, nnx.BatchStat)
  initial_state = _State(params, statistics, optimizer.init(params))
  start_epoch, state = distributed.broadcast_from_primary(
    (0, initial_state)
    if distributed.get_process_index()
    else _load_state(state_directory, initial_state)
  )
  state, start_epoch = _shard_arrays(state, mesh), int(start_epoch)
  max_pending_steps = 0 if hardware.is_cpu() else _MAX_PENDING_STEPS
  is_quiet = not progress or distributed.get_process_index() > 0

  get_step = functools.cache(
    functools.partial(_build_step, network, recipe, optimizer, mesh)
  )
  fractions, labels = recipe.get_epoch_fractions(), training.require_labels()
  samplings = [data.clouds for data in (training, *other_samplings)]
  for epoch, fraction in enumerate(fractions[start_epoch:], start=start_epoch):
    rng = np.random.default_rng([seed, epoch])
    order = rng.permutation(len(training))
    sources = rng.integers(len(samplings), size=len(training))
    batches = order[: steps_per_epoch * batch_size].reshape(-1, batch_size)
    epoch_key = jax.random.fold_in(jax.random.PRNGKey(seed), epoch)
    keys = np.asarray(jax.random.split(epoch_key, len(batches)))
    description = f"epoch {epoch + 1}/{len(fractions)}"
    with tqdm.tqdm(
      desc=description, total=len(batches), disable=is_quiet, mininterval=1
    ) as bar:
      losses = []
      for indices, key in zip(batches, keys, strict=True):
        clouds = np.stack([samplings[sources[index]][index] for index in indices])
        batch = _shard_arrays((clouds, labels[indices]), mesh, batching.MESH_AXIS)
        state, loss = get_step(fraction)(state, *batch, _shard_arrays(key, mesh))
        losses.append(loss)
        jax.block_until_ready(losses[-1 - max_pending_steps :][0])
        bar.update()
      mean_loss = sum(map(float, losses)) / len(losses)
      if not np.isfinite(mean_loss):
        raise InputError(f"Training diverged in {description}: the loss is not finite.")
      nnx.update(network, *_get_local_copy(state)[:2])
      value = evaluate_objective(network, recipe, validation, fraction, exact=False)
      metric_name = f"validation {recipe.objective.metric}"
      bar.set_postfix({"loss": mean_loss, metric_name: value})
    distributed.run_on_primary(
      functools.partial(_save_state, state_directory, epoch + 1, _get_local_copy(state))
    )
  nnx.update(network, *_get_local_copy(state)[:2])
  network.eval()


def evaluate_objective(
  network: Network,
  recipe: Recipe,
  data: Dataset,
  fraction: float = 1,
  exact: bool = True,
) -> float:
  """Returns the objective's metric, averaged over `data`."""
  model = freeze_for_inference(
    network, numerics.Numerics() if exact else numerics.get_fast_numerics()
  )
  model.point_fraction = fraction
  values = batching.map_rows(
    _compute_row_metric,
    (data.clouds, data.require_labels()),
    shared=model,
    batch_size=16,
    static=(recipe.objective, fraction),
  )
  return float(values.mean())


def _build_mesh(batch_size: int) -> jax.sharding.Mesh:
  """Returns the largest mesh over all hosts whose size divides `batch_size`."""
  host_count = distributed.get_process_count()
  if batch_size % host_count:
    raise InputError(f"{host_count} hosts cannot share a batch of {batch_size}.")
  limit = min(distributed.all_gather_json(jax.local_device_count()))
  per_host = max(n for n in range(1, limit + 1) if batch_size % (n * host_count) == 0)
  indices = distributed.all_gather_json(jax.process_index())
  devices = [jax.local_devices(index)[:per_host] for index in indices]
  return jax.sharding.Mesh(np.ravel(devices), (batching.MESH_AXIS,))


def _shard_arrays(tree: Any, mesh: jax.sharding.Mesh, *axes: str) -> Any:
  """Transfers arrays that every host has to `mesh`, sharded along `axes`."""
  sharding = jax.NamedSharding(mesh, PartitionSpec(*axes))
  return jax.tree.map(
    lambda a: jax.make_array_from_process_local_data(sharding, np.asarray(a), a.shape),
    tree,
  )


def _get_local_copy(state: _State) -> _State:
  """Returns this host's copy of the replicated `state`."""
  return jax.tree.map(lambda array: array.addressable_data(0), state)


def _compute_row_metric(
  row: tuple[Array, Array], network: Network, static: Any
) -> Array:
  objective, fraction = static
  return objective.compute_metric(network, *row, fraction)


def _build_step(
  network: Network,
  recipe: Recipe,
  optimizer: optax.GradientTransformation,
  mesh: jax.sharding.Mesh,
  fraction: float,
) -> Callable[..., tuple[_State, Array]]:
  """Returns the compiled update for one point fraction."""
  template = nnx.clone(network)
  template.train()
  template.point_fraction = fraction
  set_numerics(template, numerics.get_fast_numerics(training=True))
  template.set_attributes(device_axis=batching.MESH_AXIS, raise_if_not_found=False)
  graph = nnx.graphdef(template)

  def compute_gradients(
    params: Any, statistics: Any, clouds: Array, labels: Array, key: PRNGKeyArray
  ) -> Any:
    def compute_loss(params: Any) -> tuple[Array, Any]:
      model = nnx.merge(graph, params, statistics, copy=True)
      device_key = jax.random.fold_in(key, jax.lax.axis_index(batching.MESH_AXIS))
      loss = recipe.objective.compute_loss(model, clouds, labels, device_key, fraction)
      return loss, nnx.state(model, nnx.BatchStat)

    return jax.lax.pmean(
      jax.value_and_grad(compute_loss, has_aux=True)(params), batching.MESH_AXIS
    )

  replicated, by_row = PartitionSpec(), PartitionSpec(batching.MESH_AXIS)
  sharded = jax.shard_map(
    compute_gradients,
    mesh=mesh,
    in_specs=(replicated, replicated, by_row, by_row, replicated),
    out_specs=replicated,
    check_vma=False,
  )

  @jax.jit
  def run_step(state: _State, *batch: Array) -> tuple[_State, Array]:
    params, statistics, optimizer_state = state
    (loss, statistics), grads = sharded(params, statistics, *batch)
    updates, optimizer_state = optimizer.update(grads, optimizer_state, params)
    params = optax.apply_updates(params, updates)
    return _State(params, statistics, optimizer_state), loss

  return run_step


def _list_stored_epochs(directory: Path) -> list[int]:
  return sorted(int(f.name) for f in directory.glob("*") if f.name.isdecimal())


def _save_state(directory: Path, epochs: int, state: _State) -> None:
  leaves = {str(index): leaf for index, leaf in enumerate(jax.tree.leaves(state))}
  checkpoints.save_arrays(directory / str(epochs), leaves)
  for epoch in _list_stored_epochs(directory)[:-1]:
    filesystem.atomic_remove(directory / str(epoch))


def _load_state(directory: Path, initial_state: _State) -> tuple[int, _State]:
  """Returns the number of completed epochs, and the state after them."""
  epochs = max(_list_stored_epochs(directory), default=0)
  if not epochs:
    return 0, initial_state
  stored = checkpoints.load_arrays(directory / str(epochs))
  leaves = [stored[str(index)] for index in range(len(stored))]
  return epochs, jax.tree.unflatten(jax.tree.structure(initial_state), leaves)
