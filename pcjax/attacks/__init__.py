"""Attacks, each `attack(model, points, label, key, **options)`, and their components.

`model` is any function from points [N, 3] to logits [C], or a `Classifier`; `points` is
the clean cloud, in the model's frame; `label` is its class; and `key` is a JAX random
key. These options have the same meaning in every attack that has them.

Args:
  target: The class to reach. By default, any class other than `label` is a success.
  epsilon: The maximum displacement of any point, or None for no limit.
  norm: The norm of a displacement: `l2` is its length, and `linf` its largest
    coordinate, which is the box budget of most published defenses.
  max_points: The maximum number of moved or removed points.
  steps: The number of optimizer updates, per round if the attack has `rounds`.
  learning_rate: Adam's learning rate.
  max_queries: The maximum number of clouds that the model classifies.
  queries_per_step: The number of candidates that it receives as one batch.
  surrogate: Another model of the same classes, whose gradient orders the queries.
"""

from pcjax.attacks import constraints, losses
from pcjax.attacks.base import Attack, attack, define_attack
from pcjax.attacks.binary_search import search_constant
from pcjax.attacks.criteria import Criterion, Goal
from pcjax.attacks.logit_scale import create_goal, normalize_logits
from pcjax.attacks.optimization import Found, Iterate, descend, minimize, shift_points
from pcjax.attacks.result import AttackResult, FinalCloud, QueryResult, conclude
from pcjax.attacks.reuse import Reuse
from pcjax.attacks.spec import AttackSpec, attach_spec, get_spec, has_spec, title

# isort: off
# The registry: one line per attack, in the order of reports.
from pcjax.attacks.methods.sparse import sparse as sparse
from pcjax.attacks.methods.scp import scp as scp
from pcjax.attacks.methods.adv_stick import adv_stick as adv_stick
from pcjax.attacks.methods.rand_occ import rand_occ as rand_occ
from pcjax.attacks.methods.crit_occ import crit_occ as crit_occ
from pcjax.attacks.methods.high_sal import high_sal as high_sal
from pcjax.attacks.methods.low_sal import low_sal as low_sal
from pcjax.attacks.methods.mini_pert import mini_pert as mini_pert
from pcjax.attacks.methods.add_points import add_points as add_points
from pcjax.attacks.methods.adv3d import adv3d as adv3d
from pcjax.attacks.methods.pgd import pgd as pgd
from pcjax.attacks.methods.apgd import apgd as apgd
from pcjax.attacks.methods.ifgm import ifgm as ifgm
from pcjax.attacks.methods.geoa3 import geoa3 as geoa3
from pcjax.attacks.methods.si_adv import si_adv as si_adv
from pcjax.attacks.methods.transfer import transfer as transfer
from pcjax.attacks.methods.cosa import cosa as cosa
from pcjax.attacks.methods.knn import knn as knn
from pcjax.attacks.methods.advpc import advpc as advpc
from pcjax.attacks.methods.aof import aof as aof
from pcjax.attacks.methods.pf_attack import pf_attack as pf_attack
from pcjax.attacks.methods.shape_adv import shape_adv as shape_adv
from pcjax.attacks.methods.mat_adv import mat_adv as mat_adv
from pcjax.attacks.methods.cfg import cfg as cfg
from pcjax.attacks.methods.ops import ops as ops
from pcjax.attacks.methods.scp_physical import scp_physical as scp_physical
from pcjax.attacks.methods.nes import nes as nes
from pcjax.attacks.methods.square import square as square
from pcjax.attacks.methods.spsa import spsa as spsa
from pcjax.attacks.methods.guided_query import guided_query as guided_query
from pcjax.attacks.methods.si_adv_query import si_adv_query as si_adv_query
from pcjax.attacks.methods.simba_pp import simba_pp as simba_pp
from pcjax.attacks.methods.simba import simba as simba
from pcjax.attacks.methods.boundary import boundary as boundary
from pcjax.attacks.methods.rotation import rotation as rotation
# isort: on

ATTACKS: dict[str, Attack] = {
  name: value for name, value in globals().items() if has_spec(value)
}
FAMILIES: dict[str, tuple[Attack, ...]] = {
  family: tuple(each for each in ATTACKS.values() if get_spec(each).family == family)
  for family in (get_spec(each).family for each in ATTACKS.values())
}

__all__ = [
  "ATTACKS",
  "FAMILIES",
  "Attack",
  "AttackResult",
  "AttackSpec",
  "Criterion",
  "FinalCloud",
  "Found",
  "Goal",
  "Iterate",
  "QueryResult",
  "Reuse",
  "attach_spec",
  "attack",
  "conclude",
  "constraints",
  "create_goal",
  "define_attack",
  "descend",
  "get_spec",
  "losses",
  "minimize",
  "normalize_logits",
  "search_constant",
  "shift_points",
  "title",
]
__all__ += list(ATTACKS)
