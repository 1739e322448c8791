"""SCP's Fig. 5: the number of cooperative and counteractive partners per moved point.

  python -m experiments.scp_cooperation --scale=cpu --data=PATH --out=DIR

A pair cooperates if the paper's Eq. 4 holds with equal weights: half of both
displacements gives a greater loss than the mean loss of each full displacement. The
loss is the negative cross-entropy, which is concave in the logits, so even a linear
model passes. The control is the same test on the log-odds, which measures only the
network's curvature.
"""

from typing import Any

import jax
import numpy as np
from jaxtyping import Int

import pcjax
from experiments.common import measures, plots, scp_tables, table_runner
from experiments.common.runs import RunCache, RunOutput
from experiments.common.scales import Scale
from experiments.common.tables import Column, Row, Section, Table
from pcjax.attacks import losses
from pcjax.metrics import MOVED_THRESHOLD
from pcjax.runtime import batching
from pcjax.types import HostCloud

_TIE_TOLERANCE = 1e-4  # In log-odds; above the rounding error of float32 logits.
_LOSS_SUFFIXES = {"loss": "", "odds": ", by the log-odds"}
_RELATION_SIGNS = {"cooperative": 1, "counteractive": -1}


def classify_pairs(
  model: pcjax.Classifier, clean: HostCloud, adversarial: HostCloud, label: int
) -> dict[str, Int[np.ndarray, "moved moved"]]:
  """Returns, per loss, 1 for cooperative pairs, -1 for counteractive ones, else 0."""
  displacements = adversarial - clean
  indices = np.flatnonzero(np.linalg.norm(displacements, axis=-1) > MOVED_THRESHOLD)
  pairs, odds = np.triu_indices(len(indices)), np.zeros((len(indices), len(indices)))
  if len(indices):
    shared = model, clean, displacements, np.int32(label)
    odds[pairs] = batching.map_rows(
      _compute_log_odds, indices[np.stack(pairs, 1)], shared=shared
    )
  odds = np.triu(odds) + np.triu(odds, 1).T
  single_odds = np.diag(odds)
  entropy = np.logaddexp(0, single_odds)
  # The mean cross-entropy is converted to log-odds, so one tolerance applies to both.
  means = {
    "loss": np.log(np.expm1((entropy + entropy[:, None]) / 2)),
    "odds": (single_odds + single_odds[:, None]) / 2,
  }
  return {
    name: np.where(
      np.abs(mean - odds) > _TIE_TOLERANCE, np.sign(mean - odds), 0
    ).astype(int)
    for name, mean in means.items()
  }


def _compute_log_odds(pair: jax.Array, shared: Any, _: None) -> jax.Array:
  model, clean, displacements, label = shared
  cloud = clean.at[pair].add(displacements[pair] / 2)
  return losses.compute_log_odds(model.exact(cloud, None), label)


def count_partners(cache: RunCache, output: RunOutput) -> measures.Measurements:
  """Measures the mean and the histogram of the partner count, per relation and loss."""
  run, data, result, _ = output
  model, labels = cache.assets.load_model(run.model), data.require_labels()
  relations = [
    classify_pairs(model, clean, np.asarray(adversarial), label)
    for clean, adversarial, label in zip(
      data.clouds, result.points, labels, strict=True
    )
    if (clean != adversarial).any()
  ]
  measurements = {}
  for loss in _LOSS_SUFFIXES:
    for relation, sign in _RELATION_SIGNS.items():
      counts = [(signs[loss] == sign).sum(1) for signs in relations]
      mean = measures.measure_mean(np.array([per_point.mean() for per_point in counts]))
      histogram = np.bincount(np.concatenate([np.zeros(0, int), *counts])).tolist()
      measurements[f"{relation}/{loss}"] = mean | {"histogram": histogram}
  return measurements


def build_tables(scale: Scale) -> list[Table]:
  runs = {
    "scp, in full": scp_tables.PRIMARY_SCP,
    "scp": scp_tables.SCP,
    "control: largest gradients": scp_tables.SCP.with_options(selection="gradient"),
  }
  rows = [Row((name,), run, measure_extra=count_partners) for name, run in runs.items()]
  columns = [scp_tables.POINTS] + [
    Column(relation.capitalize() + suffix, f"{relation}/{loss}", decimals=1)
    for loss, suffix in _LOSS_SUFFIXES.items()
    for relation in _RELATION_SIGNS
  ]
  return [
    Table("pairs", "Fig. 5, as mean partners per point", ("Attack",), rows, columns)
  ]


def draw_plots(cache: RunCache, section: Section) -> table_runner.Plots:
  figure, grid = plots.create_grid(len(_LOSS_SUFFIXES), len(_RELATION_SIGNS), 4.6, 3)
  measurements = section["pairs"]["scp, in full"]["figures"]
  for row, (loss, suffix) in zip(grid, _LOSS_SUFFIXES.items(), strict=True):
    for axes, relation in zip(row, _RELATION_SIGNS, strict=True):
      histogram = measurements[f"{relation}/{loss}"]["histogram"]
      axes.bar(range(len(histogram)), histogram, width=1)
      axes.set(
        xlabel=f"{relation.capitalize()} partners{suffix}", ylabel="Moved points"
      )
  return {"figure_5": figure}


EXPERIMENT = table_runner.Experiment(
  "scp_cooperation", "SCP: cooperation", build_tables, draw_plots
)

if __name__ == "__main__":
  table_runner.run_as_program(EXPERIMENT)
