"""Says what a file that is not read seems to be, and what to do with it."""

from collections.abc import Collection, Iterable
from typing import Any

from ppo_kit.errors import KitError

READ = (
    "BVH, DeepMimic JSON, Isaac Lab npz, mjlab or BeyondMimic npz, amp-rsl-rl npy, GMR, legged_lab or MimicKit pkl, "
    "LAFAN1 CSV, AMP_for_hardware JSON"
)
RETARGET = "retarget it onto your robot with a tool such as GMR, or export it as BVH for the humanoids"
EXPORT = "export it as BVH, from Blender for example"
RESAVE = "save a dict of arrays with GMR's keys: fps, root_pos, root_rot, dof_pos and dof_names"
BY_KEYS = {
    "poses trans": ("AMASS, a human's SMPL parameters", RETARGET),
    "smpl_poses smpl_trans": ("a human's SMPL parameters", RETARGET),
    "global_orient body_pose": ("a human's SMPL parameters", RETARGET),
    "root_orient pose_body": ("a human's SMPL parameters", RETARGET),
    "rotation root_translation skeleton_tree": (
        "a poselib clip of IsaacGymEnvs or ASE",
        "take the same clip from Isaac Lab (npz) or MimicKit (pkl), or export its source as BVH",
    ),
    "root_trans_offset pose_aa": ("a clip of PHC or ASAP", RESAVE),
}
BY_START = {
    (b"Kaydara FBX", b"; FBX"): ("FBX", EXPORT),
    (b"glTF",): ("glTF", EXPORT),
    (b"#!OML", b":FULLY-SPECIFIED"): ("CMU's AMC", "take the BVH edition of the clip"),
    (b"\x02\x50",): ("C3D, markers without a skeleton", "solve a skeleton from it and export that as BVH"),
    (b"BZh", b"\xfd7zXZ", b"\x5d\x00\x00", b"\x04\x22\x4d\x18"): ("compressed", "unpack it first"),
    (b"version https://git-lfs",): ("a Git LFS pointer", "fetch the real file with `git lfs pull`"),
    (b"<!DOCTYPE html", b"<!doctype html", b"<html"): ("a web page", "download the raw file"),
}


def check_keys(keys: Collection[Any], layouts: Iterable[Collection[str]]) -> None:
    """Refuses a record of a known foreign kind, or with none of the keys that any of these layouts needs."""
    shares = [sum(key in keys for key in layout) / len(layout) for layout in layouts]
    if max(shares) == 1:
        return
    found = "the file has " + (", ".join(f"{key!s:.40}" for key in list(keys)[:20]) or "nothing")
    for signature, (kind, advice) in BY_KEYS.items():
        if all(key in keys for key in signature.split()):
            raise KitError(f"{found}. It seems to be {kind}, which is not read: {advice}")
    if any(str(key).endswith("data.pkl") for key in keys):
        raise KitError(f"{found}. It seems to be saved by PyTorch, which is not read: {RESAVE}")
    if max(shares) == 0:
        raise KitError(f"{found}, so it is none of the formats read ({READ}). For a robot, {RESAVE}")


def unknown_content(content: bytes, text: str) -> KitError:
    for starts, (kind, advice) in BY_START.items():
        if content[:1000].lstrip().startswith(starts):
            return KitError(f"the file seems to be {kind}, which is not read: {advice}")
    start = "starts with " + repr(text[:30]) if text else "is empty"
    return KitError(f"the file {start}, so it is none of the formats read: {READ}")
