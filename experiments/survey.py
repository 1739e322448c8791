"""Times every network, attack, defense and metric, and scoring, training and loading.

  python -m experiments.survey --out=out/survey

Each case runs twice, and the difference is compilation; 1,000 clouds run once. An
attack takes 10 steps. Each subject has its own process, whose peak memory is recorded
as the inputs grow. The same command resumes. By default the point count, cloud count
and interface vary one at a time; --full runs their product, which takes many hours.
"""

import concurrent.futures
import functools
import itertools
import json
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from experiments.common import harness, workloads
from pcjax import errors
from pcjax.runtime.process_setup import keep_freed_memory

_POINT_COUNTS = (256, 1024, 10_240)
_INTERFACES = ("function", "run", "command")
_LARGE_BATCH_SUBJECTS = ("network/pointnet", "job/score", "job/train", "job/load")
_COMMAND_SUBJECTS = (
  *_LARGE_BATCH_SUBJECTS,
  "network/dgcnn",
  "attack/scp",
  "attack/cosa",
  "defense/sor",
)
_RSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024


class _Case(NamedTuple):
  points: int
  clouds: int
  interface: str


def _list_cases(subject: str, mode: str) -> list[_Case]:
  if mode == "smoke":
    return [_Case(256, 1, interface) for interface in _INTERFACES]
  if mode == "full":
    return [
      _Case(*values)
      for values in itertools.product(_POINT_COUNTS, (1, 1000), _INTERFACES)
    ]
  interface = "function" if subject.startswith(("metric", "job")) else "run"
  cases = {_Case(count, 1, interface) for count in _POINT_COUNTS}
  cases.add(_Case(1024, 1, "function"))
  if subject in _COMMAND_SUBJECTS:
    cases.add(_Case(1024, 1, "command"))
  if subject in _LARGE_BATCH_SUBJECTS:
    cases |= {
      _Case(1024, count, name)
      for count in (100, 1000)
      for name in (interface, "command")
    }
  return sorted(cases)


def _time_call(function: Callable[[], Any]) -> float:
  start_time = time.perf_counter()
  jax.block_until_ready(function())
  return round(time.perf_counter() - start_time, 4)


def _measure_case(subject: str, case: _Case) -> dict[str, Any] | None:
  with tempfile.TemporaryDirectory() as directory:
    workload = workloads.prepare_workload(
      subject, case.points, case.clouds, Path(directory)
    )
    call, usage_scope = getattr(workload, case.interface), resource.RUSAGE_SELF
    if call is None:
      return None
    if case.interface == "command":
      usage_scope = resource.RUSAGE_CHILDREN
      call = functools.partial(
        subprocess.run,
        [sys.executable, "-m", "pcjax", *call],
        env=os.environ | {"XDG_CACHE_HOME": directory},
        check=True,
        capture_output=True,
      )
    times = {"first_s": _time_call(call)}
    times |= {"again_s": _time_call(call)} if case.clouds < 1000 else {}
  peak_bytes = resource.getrusage(usage_scope).ru_maxrss * _RSS_UNIT_BYTES
  return {**case._asdict(), **times, "peak_mb": peak_bytes // 10**6}


def _measure_subject(subject: str, mode: str) -> list[dict[str, Any]]:
  keep_freed_memory()
  rows = []
  for case in _list_cases(subject, mode):
    if row := _measure_case(subject, case):
      print(subject, *row.values(), sep="\t", flush=True)
      rows.append(row)
  return rows


def main(argv: Sequence[str]) -> None:
  parser = harness.create_report_parser(__doc__, has_data=False)
  harness.add_list_flag(parser, "subjects", workloads.SUBJECTS)
  parser.add_argument("--full", action="store_true", help="Run every combination.")
  args = parser.parse_args(argv)
  mode = "smoke" if args.smoke else "full" if args.full else "usual"
  spawn_context = multiprocessing.get_context("spawn")
  with harness.open_report("survey", args) as report:
    for subject in args.subjects:
      if subject not in workloads.SUBJECTS:
        raise errors.make_unknown_name_error("subject", subject, workloads.SUBJECTS)
      file = args.out / f"{mode}_{subject.replace('/', '_')}.json"
      if not file.exists():
        with concurrent.futures.ProcessPoolExecutor(1, spawn_context) as pool:
          rows = pool.submit(_measure_subject, subject, mode).result()
        harness.write_text(file, json.dumps(rows))
      report[subject] = json.loads(file.read_text(encoding="utf-8"))


if __name__ == "__main__":
  harness.run_program(main)
