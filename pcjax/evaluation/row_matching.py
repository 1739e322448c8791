"""Finds the clean source of adversarial clouds whose rows kept their order."""

import itertools

import numpy as np
from jaxtyping import Float, Int
from scipy import special

from pcjax.evaluation.shape_matching import standardize_cloud, subsample_rows
from pcjax.types import HostCloud, HostClouds

_ROW_SAMPLE_SIZE = 256
_BLOCK_SIZE = 128  # Adversarial clouds per matrix product.
_NEGLIGIBLE_ROW_ERROR = 1e-3  # Unrelated clouds have a row error of about 2.
_MIN_UNCHANGED_FRACTION = 0.9
_VERIFICATION_P_VALUE, _MISMATCH_P_VALUE = 1e-4, 1e-10


def compare_rows(
  clean: HostClouds, clouds: dict[int, HostCloud]
) -> tuple[dict[int, int], set[int]]:
  """Compares clouds row by row, which identifies the source even of a strong attack.

  Returns:
    The better clean index of each mispaired cloud, and the indices that are verified.
  """
  references = np.array(list(map(_compute_row_features, clean)))
  bases = np.ascontiguousarray(np.linalg.qr(references).Q.swapaxes(1, 2))
  samples = {
    index: _compute_row_features(cloud[: clean.shape[1]])
    for index, cloud in clouds.items()
    if len(cloud) >= clean.shape[1]
  }
  own_errors = {i: 3 * np.mean((samples[i] - references[i]) ** 2) for i in samples}
  verified = {
    index
    for index, error in own_errors.items()
    if error <= _NEGLIGIBLE_ROW_ERROR or _is_sparse_change(clean[index], clouds[index])
  }
  matches = {}
  for block in itertools.batched(sorted(samples.keys() - verified), _BLOCK_SIZE):
    features = np.array([samples[index] for index in block])
    nearest = np.tensordot(features, references, ([1, 2], [1, 2])).argmax(1)
    regressions = _find_best_regressions(bases, features)
    for index, closest, best, p_value in zip(block, nearest, *regressions, strict=True):
      sample = samples[index]
      error = 3 * np.mean((sample - references[closest]) ** 2)
      _, [own_p_value] = _find_best_regressions(bases[index, None], sample[None])
      # An attack may approach another cloud, but that cloud's own pair is closer still.
      if error < own_errors[index] / 4 and error <= own_errors.get(closest, np.inf):
        matches[index] = int(closest)
      elif own_p_value < _VERIFICATION_P_VALUE:
        verified.add(index)
      elif p_value < _MISMATCH_P_VALUE:
        matches[index] = int(best)
  return matches, verified


def _compute_row_features(cloud: HostCloud) -> HostCloud:
  """Returns standardized differences of consecutive sampled rows.

  Differencing removes the correlation that a sort or scan order gives unrelated clouds,
  and clipping bounds the influence of outliers.
  """
  differences = np.diff(subsample_rows(cloud, _ROW_SAMPLE_SIZE).astype(float), axis=0)
  return standardize_cloud(standardize_cloud(differences).clip(-3, 3)).astype(
    np.float32
  )


def _find_best_regressions(
  bases: Float[np.ndarray, "b 3 rows"], features: Float[np.ndarray, "a rows 3"]
) -> tuple[Int[np.ndarray, " a"], Float[np.ndarray, " a"]]:
  """Regresses each of `features` on each orthonormal basis of `bases`.

  Returns:
    The index of the basis that explains the most variance, and that fit's p-value.
  """
  row_count = bases.shape[-1]
  columns = np.concatenate(features, axis=1)
  squares = np.square(bases.reshape(-1, row_count) @ columns)
  explained = (
    squares.reshape(len(bases), 3, -1).sum(1).reshape(len(bases), -1, 3).sum(2)
  )
  fractions = np.minimum(explained.max(0) / row_count, 1, dtype=float)
  # Differencing leaves two thirds of the degrees of freedom.
  return explained.argmax(0), special.betaincc(1.5, row_count / 3 - 1.5, fractions)


def _is_sparse_change(clean: HostCloud, cloud: HostCloud) -> bool:
  return bool((clean == cloud[: len(clean)]).all(1).mean() >= _MIN_UNCHANGED_FRACTION)
