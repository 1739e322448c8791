"""Defenses. Each wraps a classifier into another: `defense(model, **options)`.

For an attacker without knowledge of the defense, attack the undefended model and score
on the defended one. For an adaptive attacker, attack the defended model.
"""

from collections.abc import Callable

from pcjax.defenses.base import defense, preprocessed
from pcjax.defenses.methods.sor import drop_outliers
from pcjax.defenses.methods.srs import drop_random
from pcjax.defenses.purifiers import purified
from pcjax.models.classifier import Classifier

# isort: off
# The registry: one line per defense, in the order of reports.
from pcjax.defenses.methods.srs import srs as srs
from pcjax.defenses.methods.sor import sor as sor
from pcjax.defenses.methods.dup_net import dup_net as dup_net
# isort: on

DEFENSES: dict[str, Callable[..., Classifier]] = {
  name: value for name, value in globals().items() if hasattr(value, "is_defense")
}

__all__ = [
  "DEFENSES",
  "defense",
  "drop_outliers",
  "drop_random",
  "preprocessed",
  "purified",
]
__all__ += list(DEFENSES)
