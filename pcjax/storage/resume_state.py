"""The intermediate results of a job, stored in its output directory."""

import contextlib
import re
from pathlib import Path

from pcjax.errors import InputError
from pcjax.storage import filesystem, signatures, versioning
from pcjax.storage.fingerprint import Fingerprint, find_differences

DIRECTORY = "unfinished"
FORMAT_VERSION = 1
_SETTINGS_FILE = "settings.json"
_VERSION_KEY = "pcjax_format_version"
# Up to 0.5.0 there was no version: attacks and training are known by these keys.
_SIGNATURE_KEYS = (_VERSION_KEY, "pcjax's version", "data_sha256")
# A journal's batch or a training epoch, or the temporary path of one.
_ENTRY_NAME = re.compile(r"\.?(\d+)(\.npz)?(\.partial)?")


class ResumeState:
  """The state of the job with `fingerprint` in `output_directory`, which is locked.

  Raises `InputError` if another job's state is there, unless `overwrite` is set.

  Attributes:
    directory: Where the job stores its intermediate results.
    is_initialized: Whether `directory` exists and belongs to this job.
  """

  def __init__(
    self, output_directory: Path, fingerprint: Fingerprint, overwrite: bool
  ) -> None:
    self.directory, self._fingerprint = output_directory / DIRECTORY, fingerprint
    stored = read_stored_fingerprint(output_directory)
    differences = find_differences(stored, fingerprint) if stored else []
    self.is_initialized = bool(stored) and not differences
    if differences and not overwrite:
      raise InputError(
        f"{output_directory} holds an unfinished run with other data or settings: "
        f"{', '.join(differences)}. Repeat its command to resume it, or pass "
        "--overwrite."
      )
    is_occupied = self.directory.is_file() or filesystem.list_visible_names(
      self.directory
    )
    if is_occupied and not stored:
      raise InputError(
        f"{self.directory} was not written by pcjax, and the resume state needs its "
        "name. Move it, or choose another output directory."
      )

  def initialize(self) -> None:
    """Creates the state of this job. Another job's state is kept until this call."""
    if not self.is_initialized:
      self.discard()
      self.directory.mkdir(exist_ok=True)
      settings = {_VERSION_KEY: FORMAT_VERSION, **self._fingerprint}
      with filesystem.atomic_write(
        self.directory / _SETTINGS_FILE, durable=True
      ) as file:
        versioning.write_json(file, settings, allow_nan=True)
      self.is_initialized = True

  def discard(self) -> None:
    """Removes the stored state. Any other file in `directory` stays."""
    matches = (_ENTRY_NAME.fullmatch(entry.name) for entry in self.directory.glob("*"))
    # In ascending order, so that the latest epoch is valid for as long as any exists.
    for match in sorted(filter(None, matches), key=lambda m: (int(m[1]), m[0])):
      filesystem.atomic_remove(self.directory / match[0])
    (self.directory / _SETTINGS_FILE).unlink(missing_ok=True)
    with contextlib.suppress(OSError):
      self.directory.rmdir()
    self.is_initialized = False


def read_stored_fingerprint(output_directory: Path) -> Fingerprint:
  """Returns the fingerprint of the unfinished job, or an empty dict if none exists."""
  file = output_directory / DIRECTORY / _SETTINGS_FILE
  settings = signatures.read_object(file)
  if settings.keys().isdisjoint(_SIGNATURE_KEYS):
    return {}
  versioning.require_supported_version(
    file, settings.pop(_VERSION_KEY, 1), FORMAT_VERSION
  )
  return settings
