"""Audits a model with a fixed suite of attacks, and writes a report.

The same command resumes an interrupted audit.

pcjax evaluate --model=pointnet --data=PATH --limit=100 --out=out/audit --fail_below=0.3
"""

from argparse import ArgumentParser, Namespace
from typing import Any

import jax

from pcjax.cli import distributed_flags, flags
from pcjax.errors import InputError
from pcjax.evaluation.audit import summary
from pcjax.evaluation.audit.result import Audit
from pcjax.storage import layouts, resumable_job
from pcjax.terminal import escape_control_characters
from pcjax.workflows import inputs, log, specs
from pcjax.workflows.evaluate import evaluate, require_gradients

_BELOW_THRESHOLD_STATUS = 1


def add_flags(parser: ArgumentParser) -> None:
  flags.add_model_flags(parser)
  text = (
    "A model to transfer from, or none. By default pointnet, if it has the classes."
  )
  flags.add_flag(parser, "surrogate", text)
  text = "Exit with status 1 if the accuracy under attack is below this fraction."
  flags.add_flag(parser, "fail_below", text, type=float)
  text = f"The budget ε for --fail_below. By default {summary.DEFAULT_EPSILON}."
  flags.add_flag(parser, "at_epsilon", text, type=float)
  text = "Instead, the budget for --fail_below as a number of points."
  flags.add_flag(parser, "at_points", text, type=int)
  flags.add_data_flags(parser)
  flags.add_output_flags(parser)
  distributed_flags.add_flags(parser)


def run_command(args: Namespace) -> int:
  output = flags.build_output(args, layouts.build_audit_layout())
  threshold, epsilon, points = args.fail_below, args.at_epsilon, args.at_points
  summary.get_budget_index(epsilon, points)  # It rejects an unknown budget.
  if threshold is None and (epsilon, points) != (None, None):
    raise InputError("--at_epsilon and --at_points need --fail_below.")
  if threshold is not None and not 0 <= threshold <= 1:
    raise InputError(f"--fail_below must be a fraction from 0 to 1, not {threshold:g}.")
  with distributed_flags.join_cluster(args):
    resumable_job.validate_before_loading(output)
    audit = _run_audit(args)
  print(audit)
  print(f"Open {output.directory / layouts.REPORT_FILE} in a browser.")
  if threshold is None:
    return 0
  check = audit.check_accuracy(threshold, epsilon=epsilon, points=points)
  print(escape_control_characters(str(check)))
  return 0 if check.passed else _BELOW_THRESHOLD_STATUS


def _run_audit(args: Namespace) -> Audit:
  model, key = flags.load_model(args), jax.random.key(args.seed)
  require_gradients(model)
  surrogate: Any = "bundled" if args.surrogate is None else None
  if args.surrogate not in (None, "none"):
    surrogate = specs.resolve_model(args.surrogate)
  source = inputs.DataSource(**flags.get_values(args, *flags.DATA_FLAGS))
  data = source.load_for_model(model)
  model = model.with_normals(data.clouds, data.normals)
  log.log_model(model, "through")
  inputs.classify_clean_clouds(model, model, data, key)
  settings = flags.get_redacted_values(args, "model", "surrogate", *flags.DATA_FLAGS)
  return evaluate(
    model,
    data,
    key=key,
    surrogate=surrogate,
    out=args.out,
    overwrite=args.overwrite,
    notes={"settings": settings},
  )
