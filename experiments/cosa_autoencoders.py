"""CoSA's Table VI: the attack through Point-MAE and through PointFlow.

python -m experiments.cosa_autoencoders --scale=cpu --data=PATH --out=DIR
"""

from experiments.common import cosa_tables, measures, table_runner
from experiments.common.runs import RunCache, RunOutput
from experiments.common.scales import Scale
from experiments.common.tables import Column, Table


def measure_reconstruction(cache: RunCache, output: RunOutput) -> measures.Measurements:
  """Measures the distance between each cloud and its decoded latent."""
  run = cosa_tables.create_decoding_run(output.run, base_subspace=False)
  measurements = measures.measure_run(cache, cache.compute_output(run))
  return {
    f"decoded/{name}": measurements[f"all/{name}"] for name in ("chamfer", "hausdorff")
  }


def build_tables(scale: Scale) -> list[Table]:
  rows, cosa = [], cosa_tables.create_run("cosa")
  for name in cosa_tables.AUTOENCODERS:
    row = cosa_tables.create_row(scale, cosa._replace(autoencoder=name), name)
    rows.append(row._replace(measure_extra=measure_reconstruction))
  for name, run in cosa_tables.build_cosa_controls(cosa).items():
    rows.append(cosa_tables.create_row(scale, run, name))
  columns = (
    *cosa_tables.COLUMNS,
    Column("Reconstruction CD (1e-4)", "decoded/chamfer", 1e-4, 1),
    Column("Reconstruction HD (1e-3)", "decoded/hausdorff", 1e-3, 1),
  )
  comparisons = cosa_tables.compare_with_first(rows)
  return [Table("cosa_6", "Table VI", ("Autoencoder",), rows, columns, comparisons)]


EXPERIMENT = table_runner.Experiment(
  "cosa_autoencoders", "CoSA: autoencoders", build_tables
)

if __name__ == "__main__":
  table_runner.run_as_program(EXPERIMENT)
