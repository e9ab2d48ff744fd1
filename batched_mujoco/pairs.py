"""Lists the pairs of geoms that can touch. For a small model, testing each is quicker than MuJoCo's search for them."""

import itertools
import warnings
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import mujoco


def can_touch(model: "mujoco.MjModel", a: int, b: int) -> bool:
    """MuJoCo's filters: not within one rigid body, nor between one and its parent unless that is the world."""
    first, second = bodies = model.body_weldid[model.geom_bodyid[[a, b]]]
    are_jointed = first and second and (model.body_weldid[model.body_parentid[bodies]] == (second, first)).any()
    are_meant = (model.geom_contype[[a, b]] & model.geom_conaffinity[[b, a]]).any()
    return bool(first != second and are_meant and not are_jointed)


def compile_with_pairs(source: "mujoco.MjSpec | str") -> "mujoco.MjModel":
    """The model, with the same contacts in the same order. They no longer follow a change to a geom's parameters.

    It is for models without pairs or exclusions of their own, whose geoms have equal priority and `solmix`.
    """
    import mujoco

    with warnings.catch_warnings(action="ignore"):  # of deprecated attributes in Gymnasium's files
        spec = mujoco.MjSpec.from_file(source) if isinstance(source, str) else source
        for number, geom in enumerate(spec.geoms):
            geom.name = geom.name or f"geom {number}"
        model = spec.compile()
        for both in map(list, itertools.combinations(range(model.ngeom), 2)):
            if can_touch(model, *both):
                spec.add_pair(
                    geomname1=model.geom(both[0]).name,
                    geomname2=model.geom(both[1]).name,
                    condim=model.geom_condim[both].max(),
                    friction=np.repeat(model.geom_friction[both].max(0), [2, 1, 2]),
                    margin=model.geom_margin[both].sum(),
                    gap=model.geom_gap[both].sum(),
                    solref=model.geom_solref[both].mean(0),
                    solimp=model.geom_solimp[both].mean(0),
                )
        for geom in spec.geoms:
            geom.contype = geom.conaffinity = 0
        return spec.compile()
