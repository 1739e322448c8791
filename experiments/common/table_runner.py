"""Runs an experiment's tables: measures each row that has no stored record."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from experiments.common import harness, markdown, measures, sign_tests
from experiments.common.assets import Assets
from experiments.common.runs import RunCache, hash_json
from experiments.common.scales import SCALES, Scale
from experiments.common.tables import Record, Row, Section, Table
from pcjax import errors
from pcjax.errors import InputError
from pcjax.evaluation import results
from pcjax.storage import filesystem, versioning

FORMAT_VERSION = 1

Plots = Mapping[str, Figure]


class Experiment(NamedTuple):
  """Some of a paper's tables and figures.

  Attributes:
    name: The name of its module and of its output files.
    title: The title of its page.
    build_tables: Returns the tables at a scale.
    draw_plots: Returns the plots by name, after every row is measured.
  """

  name: str
  title: str
  build_tables: Callable[[Scale], Sequence[Table]]
  draw_plots: Callable[[RunCache, Section], Plots] = lambda cache, section: {}


def run_as_program(experiment: Experiment) -> None:
  """The entry point of a table experiment's module."""
  harness.run_program(functools.partial(main, experiment), cache_compilation=True)


def main(experiment: Experiment, argv: Sequence[str]) -> None:
  """Runs `experiment` with the flags in `argv`."""
  parser = harness.create_parser(experiment.title)
  parser.add_argument("--scale", choices=SCALES, default="cpu", help="How much to run.")
  parser.add_argument(
    "--weights",
    type=harness.parse_path,
    help="A directory of checkpoints, each named as the bundled one that it replaces.",
  )
  parser.add_argument(
    "--overwrite",
    action="store_true",
    help="Replace rows of another scale, or from other weights, data or options.",
  )
  args = parser.parse_args(argv)
  cache = open_cache(args.data, args.out, SCALES[args.scale], args.weights)
  run_experiment(experiment, cache, args.out, args.overwrite)


def open_cache(
  data_path: Path,
  output_directory: Path,
  scale: Scale,
  weights_directory: Path | None = None,
) -> RunCache:
  """Loads the dataset, and returns the run cache in `output_directory`."""
  filesystem.require_directory(output_directory)
  directory = output_directory / harness.CACHE_DIRECTORY
  assets = Assets(data_path, weights_directory, directory / "latents", scale)
  return RunCache(directory, assets, scale)


def run_experiment(
  experiment: Experiment,
  cache: RunCache,
  output_directory: Path,
  overwrite: bool = False,
) -> Section:
  """Writes the experiment's JSON and Markdown after each row, and then its plots."""
  file, dataset = (
    output_directory / f"{experiment.name}.json",
    cache.assets.dataset_name,
  )
  tables = experiment.build_tables(cache.scale)
  rows = [
    (table, row)
    for table in tables
    for row in table.rows
    if cache.assets.has_weights(row.run.model)
  ]
  with harness.lock_experiment(cache.directory, experiment.name):
    sections = _load_sections(file, cache.scale, overwrite)
    stored_section = sections.get(dataset, {})
    section = sections[dataset] = {table.name: {} for table in tables}
    for table, row in rows:
      record = stored_section.get(table.name, {}).get(row.name)
      if record and record["identity"] == _hash_row(cache, table, row):
        section[table.name][row.name] = record
      elif record and not overwrite:
        raise InputError(
          f"{file} has the row {row.name!r} from other weights, data or options. "
          "Choose another directory, or pass --overwrite."
        )
    for table, row in rows:
      if row.name not in section[table.name]:
        print(f"{table.title}: {row.name}", flush=True)
        section[table.name][row.name] = _measure_row(cache, table, row)
        _save_sections(experiment, cache.scale, sections, file)
    for name, figure in experiment.draw_plots(cache, section).items():
      image_file = file.with_name(f"{experiment.name}_{name}_{dataset.lower()}.png")
      with filesystem.atomic_write(image_file) as temporary_path:
        figure.savefig(temporary_path, dpi=90, format="png")
    _save_sections(experiment, cache.scale, sections, file)
  print(f"Wrote {file.with_suffix('.md')}.")
  return section


def render_stored_page(experiment: Experiment, file: Path) -> str:
  """Returns the Markdown of the results in the JSON `file`, without measuring."""
  stored = versioning.read_versioned_json(file, FORMAT_VERSION)
  return markdown.render_page(
    f"{experiment.title}, at the scale `{stored['scale']}`",
    experiment.build_tables(SCALES[stored["scale"]]),
    stored["results"],
    sorted(file.parent.glob(f"{experiment.name}_*.png")),
  )


def _get_target_models(cache: RunCache, row: Row) -> dict[str, str]:
  """Returns the target models of `row` that have weights."""
  return {
    key: name
    for key, name in row.target_models.items()
    if cache.assets.has_weights(name)
  }


def _hash_row(cache: RunCache, table: Table, row: Row) -> str:
  weights = {
    name: cache.assets.hash_weights(name)
    for name in _get_target_models(cache, row).values()
  }
  keys = sorted(column.key for column in table.columns)
  cloud_count = len(cache.get_data(row.run))
  return hash_json([cache.build_fingerprint(row.run), cloud_count, weights, keys])


def _measure_row(cache: RunCache, table: Table, row: Row) -> Record:
  output, target_models = cache.compute_output(row.run), _get_target_models(cache, row)
  keys = [column.key for column in table.columns]
  with_emd = any(key.endswith("/emd") for key in keys)
  measurements = measures.measure_run(
    cache, output, list(target_models.values()), with_emd
  )
  measurements |= {key: measurements[name] for key, name in target_models.items()}
  for key, rate_keys in row.mean_rates.items():
    if set(rate_keys) <= target_models.keys():
      measurements[key] = measures.average_rates([measurements[k] for k in rate_keys])
  if row.measure_extra:
    measurements |= row.measure_extra(cache, output)
  return {
    "identity": _hash_row(cache, table, row),
    "clouds": len(output.data),
    "steps": cache.format_steps(row.run),
    "attack": row.run.attack,
    "model": row.run.model,
    "options": cache.get_scalar_options(row.run),
    **results.get_environment(),
    "figures": {key: measurements[key] for key in keys if key in measurements},
    "paper": table.get_published_values(cache.assets.dataset_name, row),
  }


def _load_sections(file: Path, scale: Scale, overwrite: bool) -> dict[str, Section]:
  if not (stored := versioning.read_versioned_json(file, FORMAT_VERSION)):
    return {}
  with errors.wrap_read_errors(file):
    if stored["scale"] == scale.name:
      return stored["results"]
  if not overwrite:
    raise InputError(
      f"{file} has the scale {stored['scale']}, not {scale.name}. Choose another "
      "directory, or pass --overwrite."
    )
  return {}


def _save_sections(
  experiment: Experiment, scale: Scale, sections: Mapping[str, Section], file: Path
) -> None:
  tables = [table for table in experiment.build_tables(scale) if table.comparisons]
  contents: dict[str, Any] = {
    "format_version": FORMAT_VERSION,
    "scale": scale.name,
    "results": sections,
  }
  contents["sign_tests"] = {
    dataset: {
      table.name: sign_tests.run_sign_tests(
        table.comparisons, section.get(table.name, {})
      )
      for table in tables
    }
    for dataset, section in sections.items()
  }
  harness.write_compact_json(file, contents)
  harness.write_text(file.with_suffix(".md"), render_stored_page(experiment, file))
