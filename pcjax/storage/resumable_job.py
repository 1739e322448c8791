"""`ResumableJob`: lock, fingerprint check, resume and commit, on one or many hosts."""

import contextlib
from types import TracebackType
from typing import Self

from pcjax.errors import InputError
from pcjax.runtime import distributed
from pcjax.storage import manifest, resume_state, signatures, transaction
from pcjax.storage.fingerprint import Fingerprint, find_differences
from pcjax.storage.output import Output
from pcjax.storage.resume_state import ResumeState

FINGERPRINT_KEY = "identity"  # In the marker file of an output that can be reused.


class ResumableJob:
  """A context in which the computation with `fingerprint` owns `output`.

  Every host enters it, and only the first one accesses the directory.

  Attributes:
    is_complete: Whether the output holds the finished result of this computation.
    state: The intermediate results. None on other hosts, or if `is_complete`.
  """

  def __init__(self, output: Output, fingerprint: Fingerprint) -> None:
    self._output, self._fingerprint = output, fingerprint
    self._exit_stack = contextlib.ExitStack()
    self.is_complete = False
    self.state: ResumeState | None = None

  def __enter__(self) -> Self:
    first, *others = distributed.all_gather_json(self._fingerprint)
    for other in others:
      if differences := find_differences(first, other):
        raise InputError(f"The hosts differ in: {', '.join(differences)}.")
    with contextlib.ExitStack() as exit_stack:
      self.is_complete = distributed.run_on_primary(
        lambda: self._open_directory(exit_stack)
      )
      self._exit_stack = exit_stack.pop_all()
    return self

  def __exit__(
    self,
    error_type: type[BaseException] | None,
    error: BaseException | None,
    traceback: TracebackType | None,
  ) -> None:
    self._exit_stack.close()

  def initialize_state(self) -> None:
    """Creates the state's directory, for a job that writes to it directly."""
    distributed.run_on_primary(lambda: self.state.initialize() if self.state else None)

  def commit(self, write: transaction.Writer) -> None:
    """Replaces the old output by what `write` writes, then discards the state."""

    def commit_on_first_host() -> None:
      assert self.state is not None
      self._output.commit(write)
      self.state.discard()

    distributed.run_on_primary(commit_on_first_host)

  def _open_directory(self, exit_stack: contextlib.ExitStack) -> bool:
    """Locks the directory, and returns whether its output can be reused."""
    output = self._output
    exit_stack.enter_context(output.lock())
    if stored := _read_finished_fingerprint(output):
      _require_reusable(output, find_differences(stored, self._fingerprint))
      return True
    self.state = ResumeState(output.directory, self._fingerprint, output.overwrite)
    output.validate(is_resuming=self.state.is_initialized)
    return False


def validate_before_loading(output: Output) -> None:
  """Runs the checks of `ResumableJob` that need no fingerprint."""

  def validate_on_first_host() -> None:
    transaction.recover_output(output.directory)
    if not _read_finished_fingerprint(output):
      has_state = bool(resume_state.read_stored_fingerprint(output.directory))
      output.validate(is_resuming=has_state)

  distributed.run_on_primary(validate_on_first_host)


def _read_finished_fingerprint(output: Output) -> Fingerprint | None:
  """Returns the fingerprint of a finished output that is a candidate for reuse."""
  if output.overwrite or resume_state.read_stored_fingerprint(output.directory):
    return None
  summary = signatures.read_object(output.directory / output.layout.marker_file)
  fingerprint = summary.get(FINGERPRINT_KEY)
  return fingerprint if isinstance(fingerprint, dict) else None


def _require_reusable(output: Output, differences: list[str]) -> None:
  directory, group = output.directory, output.layout.group
  if differences:
    raise InputError(
      f"{directory} is not empty: it holds a finished run with other data or settings: "
      f"{', '.join(differences)}. Choose another directory, or pass --overwrite."
    )
  paths = {output.layout.marker_file, *manifest.read_manifest(directory, group)}
  if changed_paths := paths - manifest.find_owned_paths(directory, group):
    raise InputError(
      f"{directory} is not empty, and its run cannot be reused: {min(changed_paths)} "
      "is missing or modified. Choose another directory, or pass --overwrite."
    )
