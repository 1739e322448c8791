"""What a model offers, and the refusal of attacks that need more."""

import numpy as np
import pytest

import pcjax
from pcjax import InputError, attacks
from tests.support.attack_references import CLOUD, LOW_MARGIN_MODEL
from tests.support.toys import KEY


@pytest.mark.parametrize(
  ("access", "sufficient"), [("labels", {"labels"}), ("scores", {"labels", "scores"})]
)
def test_refusal_names_exactly_the_applicable_attacks(access, sufficient):
  model = pcjax.as_classifier(LOW_MARGIN_MODEL, access=access)
  specs = {name: attacks.get_spec(each) for name, each in attacks.ATTACKS.items()}
  expected = [name for name, spec in specs.items() if spec.access in sufficient]
  assert "rand_occ" in expected
  for name in specs.keys() - set(expected):
    with pytest.raises(InputError, match=f"^{name} needs .* only {access}") as error:
      attacks.ATTACKS[name](model, CLOUD, 0, KEY)
    assert str(error.value).endswith(f": {', '.join(expected)}.")


def test_label_access_gives_one_hot_logits_and_cannot_be_raised():
  model = pcjax.as_classifier(LOW_MARGIN_MODEL, access="labels")
  logits = LOW_MARGIN_MODEL(CLOUD)
  np.testing.assert_array_equal(model(CLOUD), logits == logits.max())
  assert pcjax.as_classifier([LOW_MARGIN_MODEL, model]).access == "labels"
  assert pcjax.defenses.sor(model).access == "labels"
  with pytest.raises(InputError, match="offers only labels"):
    pcjax.as_classifier(model, access="scores")
  with pytest.raises(InputError, match="Unknown access"):
    pcjax.as_classifier(model, access="label")
