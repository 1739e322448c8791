"""The grammar of model names and options."""

from typing import Literal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pcjax
from pcjax.options import Count, MaybeScalar
from pcjax.workflows import specs
from tests.support import toys


def load_toy(source):
  """Returns a model whose logits are the maximum coordinates times `len(source)`."""
  scale = len(str(source))
  return pcjax.as_classifier(
    lambda points: scale * points.max(0), name=str(source), num_points=toys.POINTS
  )


def test_ensemble_is_the_mean_of_its_members():
  cloud = toys.make_clouds(1)[0]
  model = specs.resolve_model("a, bcd", load_toy)
  np.testing.assert_allclose(model(cloud), 2 * cloud.max(0), rtol=1e-6)


def test_defense_applies_to_one_member():
  cloud = toys.make_clouds(1)[0]
  cloud[0] = 5  # An outlier, which SOR removes.
  defended_logits = pcjax.defenses.sor(load_toy("bcd"))(cloud)
  assert defended_logits.max() < 15
  actual = specs.resolve_model("a,bcd+sor", load_toy)(cloud)
  np.testing.assert_allclose(actual, (5 + defended_logits) / 2, rtol=1e-6)


@pytest.mark.parametrize("name", ["a,b", "a+sor", "a+b,c"])
def test_existing_path_is_not_split(tmp_path, name):
  (tmp_path / name).mkdir()
  model = specs.resolve_model(str(tmp_path / name), load_toy)
  assert (model.name, model.defense) == (str(tmp_path / name), None)


def declare_options(
  count: Count,
  limit: MaybeScalar,
  scale: float,
  enabled: bool,
  tag: str,
  path: str | None,
  mode: Literal["none", "1"],
  order: Literal[1, 2],
  undeclared,
):
  """Only its signature is used."""


@pytest.mark.parametrize(
  ("pair", "expected"),
  [
    ("count=3", 3),
    ("count=many", "many"),  # For the validator to reject.
    ("limit=None", None),
    ("limit=1e-3", 0.001),
    ("scale=2", 2.0),
    ("enabled=False", False),
    ("tag=007", "007"),
    ("tag=none", "none"),
    ("path=none", None),
    ("path=a=b", "a=b"),
    ("mode=none", "none"),
    ("mode=1", "1"),
    ("order=2", 2),
    ("undeclared=007", 7),
    ("undeclared=true", True),
  ],
)
def test_option_has_its_declared_type(pair, expected):
  [actual] = specs.parse_options(pair, declare_options).values()
  assert (actual, type(actual)) == (expected, type(expected))


VALUES = st.integers() | st.floats(allow_nan=False) | st.booleans() | st.none()


@given(st.dictionaries(st.text("abc_", min_size=1), VALUES))
def test_undeclared_options_round_trip(options):
  text = ",".join(f"{name}={value}" for name, value in options.items())
  assert repr(specs.parse_options(text)) == repr(options)


def test_repeated_option_is_rejected():
  with pytest.raises(pcjax.InputError, match="'k' is given twice"):
    specs.parse_options("k=1,k=2")
