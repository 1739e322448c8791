"""Loads trained networks, by bundled name or from a checkpoint directory."""

import os
from pathlib import Path
from typing import Any

from flax import nnx

from pcjax.data import discovery
from pcjax.models import checkpoints
from pcjax.models.adapters import as_classifier
from pcjax.models.checkpoints import Arrays, Record, load_checkpoint
from pcjax.models.classifier import Classifier
from pcjax.models.external import onnx_model
from pcjax.models.network import Network, freeze_for_inference
from pcjax.models.numerics import Numerics
from pcjax.models.registry import build_network


def restore_network(record: Record, arrays: Arrays) -> Any:
  """Returns a checkpoint's network, in evaluation mode."""
  network = nnx.eval_shape(
    lambda: build_network(record["architecture"], record["config"])
  )
  checkpoints.set_weights(network, arrays)
  network.eval()
  return network


def load_network(source: str | os.PathLike[str]) -> Network:
  """Loads a trainable NNX module, by bundled name or from a checkpoint directory."""
  return restore_network(
    *load_checkpoint(source, "classifier", "autoencoder", "upsampler")
  )


def load_model(source: str | os.PathLike[str]) -> Classifier:
  """Loads a classifier, by bundled name (such as `pointnet`) or from a directory.

  A file that ends in `.onnx` is passed to `load_onnx`.
  """
  if onnx_model.is_onnx_path(source):
    return onnx_model.load_onnx(source)
  record, arrays = load_checkpoint(source, "classifier")
  if isinstance(source, str) and source in checkpoints.list_bundled("classifier"):
    return restore_classifier(record, arrays)
  directory = Path(os.path.abspath(os.path.expanduser(source)))
  return restore_classifier(record, arrays, discovery.get_display_name(directory))


def load_autoencoder(source: str | os.PathLike[str] = "advpc") -> Network:
  """Loads an autoencoder for `advpc` or `shape_adv`. `source` may also be a prior."""
  return restore_for_inference(*load_checkpoint(source, "autoencoder", "prior"))


def load_upsampler(source: str | os.PathLike[str] = "pu_net") -> Network:
  """Loads an upsampler for DUP-Net, by bundled name or from a directory."""
  return restore_for_inference(*load_checkpoint(source, "upsampler"))


def restore_for_inference(record: Record, arrays: Arrays) -> Any:
  """Returns a checkpoint's `Classifier`, or else its network, frozen for inference."""
  if record["kind"] == "classifier":
    return restore_classifier(record, arrays)
  return freeze_for_inference(restore_network(record, arrays), Numerics())


def restore_classifier(
  record: Record, arrays: Arrays, checkpoint_name: str | None = None
) -> Classifier:
  """Returns a checkpoint's classifier, named after its architecture and origin."""
  preset, imported_from = record.get("preset"), record.get("imported_from")
  qualifiers = (
    preset if preset in ("small", "adversarial") else None,
    checkpoint_name and f"checkpoint {checkpoint_name}",
    imported_from and f"imported from {imported_from}",
  )
  suffix = f" ({', '.join(filter(None, qualifiers))})" if any(qualifiers) else ""
  return as_classifier(
    restore_network(record, arrays),
    name=record["architecture"] + suffix,
    class_names=record["class_names"],
    num_points=record["num_points"],
    up_axis=record["up_axis"],
    normalization=record["normalization"],
  )
