"""CoSA's Fig. 7: decoded prototypes, and how well PointNet classifies them.

  python -m experiments.cosa_prototypes --scale=cpu --data=PATH --out=DIR

Point-MAE's decoder requires a cloud's patch centers. Each prototype uses those of the
nearest training cloud and, as a control, those of another class's prototype.
"""

import functools
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int

from experiments.common import cosa_tables, measures, plots, table_runner
from experiments.common.runs import Run, RunCache, RunOutput
from experiments.common.scales import Scale
from experiments.common.tables import Row, Section, Table, create_rate_column
from pcjax.evaluation import prediction
from pcjax.reporting.plots import annotate_axes, scatter_points
from pcjax.runtime import batching

_PLOTTED_CLASSES = ("chair", "table", "sofa")  # Both datasets have them.
_CANDIDATES_PER_CLASS = 50  # Training clouds in the search for the nearest one.

PrototypeClouds = Float[np.ndarray, "classes m n 3"]


@functools.cache
def _decode_prototypes(
  cache: RunCache, autoencoder: str, class_offset: int
) -> PrototypeClouds:
  """Decodes each prototype of class c with a context of class c - `class_offset`."""
  prior = cache.assets.load_prior(autoencoder, Run("cosa").prototype_count)
  train, prototypes = cache.assets.load_training_split(), np.asarray(prior.prototypes)
  classes = np.arange(len(prototypes))
  indices = [np.flatnonzero(train.labels == c)[:_CANDIDATES_PER_CLASS] for c in classes]
  candidates = train.take(np.concatenate(indices))
  latents, contexts = batching.map_rows(
    _encode_cloud, candidates.clouds, shared=prior.autoencoder
  )
  distances = np.linalg.norm(prototypes[:, :, None] - latents, axis=-1)
  distances = np.where(candidates.labels == classes[:, None, None], distances, np.inf)
  nearest = np.roll(distances.argmin(-1), class_offset, 0).ravel()
  codes = (
    prototypes.reshape(len(nearest), -1),
    jax.tree.map(lambda a: a[nearest], contexts),
  )
  clouds = batching.map_rows(_decode_latent, codes, shared=prior.autoencoder)
  return clouds.reshape(*prototypes.shape[:2], -1, 3)


def _encode_cloud(points: jax.Array, autoencoder: Any, _: None) -> Any:
  return autoencoder.encode(points)


def _decode_latent(code: Any, autoencoder: Any, _: None) -> jax.Array:
  return autoencoder.decode(*code)


def _predict_classes(
  cache: RunCache, clouds: PrototypeClouds
) -> Int[np.ndarray, "classes m"]:
  model, batch = (
    cache.assets.load_model("pointnet"),
    clouds.reshape(-1, *clouds.shape[2:]),
  )
  logits = prediction.predict_logits(model, batch, cache.key)
  return logits.argmax(-1).reshape(clouds.shape[:2])


def measure_accuracy(cache: RunCache, output: RunOutput) -> measures.Measurements:
  """Measures PointNet's accuracy on the decoded prototypes."""
  measurements = {}
  for key, class_offset in (("recognised", 0), ("recognised_elsewhere", 1)):
    clouds = _decode_prototypes(cache, output.run.autoencoder, class_offset)
    is_correct = _predict_classes(cache, clouds) == np.arange(len(clouds))[:, None]
    measurements[key] = measures.measure_rate(is_correct.ravel())
  return measurements


def build_tables(scale: Scale) -> list[Table]:
  prototype_rows, cloud_rows = [], []
  for name in cosa_tables.AUTOENCODERS:
    cosa = cosa_tables.create_run("cosa")._replace(autoencoder=name)
    from_prototypes = cosa_tables.create_decoding_run(cosa)
    from_latent = cosa_tables.create_decoding_run(cosa, base_subspace=False)
    prototype_rows.append(Row((name,), from_prototypes, measure_extra=measure_accuracy))
    cloud_rows.append(Row((name, "its own latent"), from_latent))
    cloud_rows.append(Row((name, "its class's prototypes"), from_prototypes))
  accuracy_columns = (
    create_rate_column("Accuracy", "recognised"),
    create_rate_column("Accuracy with another class's centers", "recognised_elsewhere"),
  )
  return [
    Table(
      "prototypes",
      "PointNet on the decoded prototypes",
      ("Autoencoder",),
      prototype_rows,
      accuracy_columns,
    ),
    Table(
      "clouds",
      "Test clouds, decoded without an attack",
      ("Autoencoder", "From"),
      cloud_rows,
      (create_rate_column("Misclassified", "success"), *cosa_tables.DISTORTION_COLUMNS),
    ),
  ]


def draw_plots(cache: RunCache, section: Section) -> table_runner.Plots:
  class_names, figures = cache.assets.test.class_names or (), {}
  class_indices = [class_names.index(name) for name in _PLOTTED_CLASSES]
  for autoencoder in cosa_tables.AUTOENCODERS:
    clouds = _decode_prototypes(cache, autoencoder, 0)[class_indices]
    predictions = _predict_classes(cache, clouds)
    figures[autoencoder], grid = plots.create_grid(
      len(clouds), clouds.shape[1], 1.9, 2.1
    )
    for (row, column), axes in np.ndenumerate(grid):
      scatter_points(axes, clouds[row, column])
      label = _PLOTTED_CLASSES[row]
      annotate_axes(
        axes, class_names[predictions[row, column]], label, f"{label} {column + 1}"
      )
  return figures


EXPERIMENT = table_runner.Experiment(
  "cosa_prototypes", "CoSA: prototypes", build_tables, draw_plots
)

if __name__ == "__main__":
  table_runner.run_as_program(EXPERIMENT)
