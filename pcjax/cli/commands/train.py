"""Trains a network. The same command resumes an interrupted run.

pcjax train --model=dgcnn --data=modelnet40_ply_hdf5_2048 --out=out/dgcnn
"""

from argparse import ArgumentParser, Namespace

from pcjax.cli import distributed_flags, flags
from pcjax.data import dataset_layouts
from pcjax.storage import layouts, resumable_job
from pcjax.training import presets
from pcjax.workflows import inputs, specs
from pcjax.workflows.train import train


def add_flags(parser: ArgumentParser) -> None:
  flags.add_flag(parser, "model", f"One of {', '.join(presets.PRESETS)}.", "pointnet")
  text = "A size and a recipe, such as published. By default the bundled weights'."
  flags.add_flag(parser, "preset", text)
  flags.add_options_flag(parser, "options", "The network's settings, such as k=40.")
  text = "The number of epochs, to which the preset's schedule is scaled."
  flags.add_flag(parser, "epochs", text, type=flags.make_integer_type(1))
  text = "A bundled name or a checkpoint directory, whose weights are trained further."
  flags.add_flag(parser, "start", text)
  flags.add_training_data_flags(parser)
  flags.add_output_flags(parser)
  distributed_flags.add_flags(parser)


def run_command(args: Namespace) -> None:
  with distributed_flags.join_cluster(args):
    recipe = presets.find_preset(args.model, args.preset)[1].recipe
    output = flags.build_output(args, layouts.CHECKPOINT)
    resumable_job.validate_before_loading(output)
    data, path = flags.load_split(args, "train"), inputs.expand_path(args.data, "data")
    layout = dataset_layouts.find_layout(path, args.variant)
    has_test_split = layout is not None and layout.parts.get("test")
    record = train(
      args.model,
      data,
      output.directory,
      test_data=flags.load_split(args, "test") if has_test_split else None,
      config=specs.parse_options(args.options),
      recipe=recipe.with_epochs(args.epochs) if args.epochs else recipe,
      notes=flags.get_provenance("train", args),
      **flags.get_values(args, "preset", "start", "seed", "overwrite"),
    )
    metric = recipe.objective.metric
    for split in filter(record.__contains__, ("validation", "test")):
      value, cloud_count = record[split][metric], record[split]["clouds"]
      print(f"{split} {metric}: {value:.4g} ({cloud_count} clouds)")
    print(f"Wrote {output.directory}.")
