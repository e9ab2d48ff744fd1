"""Finds the humanoid's joints in a skeleton, by their usual names or through a mapping file."""

import json
import os
import re
from pathlib import Path
from typing import Any

from amp_kit.skeleton import SIDES
from ppo_kit.errors import KitError

VALUES = "whose values are names, column numbers or null"
PARTS = ("hip", "knee", "ankle", "shoulder", "elbow", "wrist")
ROLES = tuple(f"{side}_{part}" for side in SIDES for part in PARTS)
# The names of PARTS in each convention, in lower case without separators. {side} is left or right, {s} is l or r.
CONVENTIONS = {
    "CMU / Mixamo": "{side}upleg {side}leg {side}foot {side}arm {side}forearm {side}hand",
    "SOMA": "{side}leg {side}shin {side}foot {side}arm {side}forearm {side}hand",
    "CMU ASF": "{s}femur {s}tibia {s}foot {s}humerus {s}radius {s}wrist",
    "Biovision / SMPL": "{side}hip {side}knee {side}ankle {side}shoulder {side}elbow {side}wrist",
    "SMPL FBX": "{s}hip {s}knee {s}ankle {s}shoulder {s}elbow {s}wrist",
    "Unity": "{side}upperleg {side}lowerleg {side}foot {side}upperarm {side}lowerarm {side}hand",
    "Daz / Poser": "{s}thigh {s}shin {s}foot {s}shldr {s}forearm {s}hand",
    "Daz Genesis": "{s}thighbend {s}shin {s}foot {s}shldrbend {s}forearmbend {s}hand",
    "Blender / Bandai Namco": "upperleg{s} lowerleg{s} foot{s} upperarm{s} lowerarm{s} hand{s}",
    "Unreal": "thigh{s} calf{s} foot{s} upperarm{s} lowerarm{s} hand{s}",
    "3ds Max Biped": "{s}thigh {s}calf {s}foot {s}upperarm {s}forearm {s}hand",
}


def read_mapping(path: Path) -> dict[str, Any]:
    """A JSON object from the target's joints to the file's: names, column numbers or null."""
    try:
        mapping = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise KitError(f"--mapping {path}: {error}") from None
    if not isinstance(mapping, dict) or not all(type(name) in (str, int, type(None)) for name in mapping.values()):
        raise KitError(f'--mapping {path} must be a JSON object like {{"left_knee": "NAME_IN_THE_FILE"}}, {VALUES}')
    return mapping


def whole_spellings(names: list[str]) -> list[set[str]]:
    """Each name in lower case without separators, with and without the prefix that all share."""
    lower = [name.lower() for name in names]
    shared = len(os.path.commonprefix([name for name in lower if name]))
    return [{re.sub(r"[\W_]", "", form) for form in (name, name[shared:])} for name in lower]


def spellings(names: list[str]) -> list[set[str]]:
    """Those, and each name without prefixes such as `mixamorig:`."""
    result = whole_spellings(names)
    for name, forms in zip(names, result, strict=True):
        words = re.findall(r"[^\W_]+", name[-200:].lower())
        forms |= {"".join(words[i:]) for i in range(len(words))}
    return result


def find_joints(names: list[str], mapping: dict[str, Any], notes: list[str]) -> dict[str, int]:
    """The index in `names` of each of ROLES, and of `head` if there is one."""
    known, exact_spellings = spellings(names), whole_spellings(names)

    def search(spelling: str) -> list[int]:
        """An exact name wins over those that only end with it, as `foot_r` does over `ik_foot_r`."""
        found = [index for index, forms in enumerate(known) if spelling in forms]
        return [index for index in found if spelling in exact_spellings[index]] or found

    def recognize(convention: str) -> dict[str, list[int]]:
        usual = [name for side in SIDES for name in CONVENTIONS[convention].format(side=side, s=side[0]).split()]
        return {role: found for role, name in zip(ROLES, usual, strict=True) if (found := search(name))}

    convention = max(CONVENTIONS, key=lambda name: len(recognize(name)))
    found = recognize(convention) | {"head": search("head")[:1]}
    listing = ", ".join(name[:40] for name in names[:200] if name)
    for role, name in mapping.items():
        if role not in (*ROLES, "head"):
            raise KitError(f"--mapping has the key {role!r}; a skeleton's keys are head, {', '.join(ROLES)}")
        exact = [index for index, other in enumerate(names) if other and other == name]
        found[role] = exact or search(re.sub(r"[\W_]", "", str(name).lower()) or "?")
        if not found[role]:
            raise KitError(f"--mapping gives {name!r} for {role}, but the skeleton's joints are {listing}")
    if missing := [role for role in ROLES if role not in found]:
        example = json.dumps({role: names[found[role][0]][:40] if role in found else "?" for role in ROLES})
        raise KitError(
            f"unknown skeleton: no joint was recognized as {', '.join(missing)}. Its joints are {listing}. "
            f"Name them in a JSON file for --mapping, and check the guesses: {example}"
        )
    for role, indices in found.items():
        if len(indices) > 1:
            raise KitError(f"{' and '.join(names[i] for i in indices[:5])} could each be {role}: say with --mapping")
    usual = f"{convention} names" if set(ROLES) - set(mapping) else ""
    notes.append(f"joints: {' and '.join(filter(None, (usual, 'the mapping' if mapping else '')))}")
    return {role: indices[0] for role, indices in found.items() if indices}
