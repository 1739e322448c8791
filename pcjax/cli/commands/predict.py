"""Classifies clouds or meshes.

pcjax predict --model=pointnet --data=chair.off
"""

from argparse import ArgumentParser, Namespace

import jax

from pcjax.cli import flags
from pcjax.evaluation import formatting, prediction, statistics, up_axis
from pcjax.workflows import inputs, log


def add_flags(parser: ArgumentParser) -> None:
  flags.add_model_flags(parser)
  flags.add_data_flags(parser)


def run_command(args: Namespace) -> None:
  model, key = flags.load_model(args), jax.random.key(args.seed)
  source = inputs.DataSource(**flags.get_values(args, *flags.DATA_FLAGS))
  data = source.load_for_model(model)
  model = model.with_normals(data.clouds, data.normals)
  log.log_model(model)
  logits = prediction.predict_logits(model, data.clouds, key)
  up_axis.require_plausible_axis(model, data, logits.argmax(-1), key)
  log.log_predictions(model, data, logits, key)
  if data.labels is not None:
    summary = statistics.summarize_rate("accuracy", logits.argmax(-1) == data.labels)
    print(f"Accuracy: {formatting.format_rate(summary, 'accuracy')}")
