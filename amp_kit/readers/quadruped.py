"""AMP_for_hardware's clips of a quadruped: 61 numbers a frame, of which the root's 7 and the 12 joints' are read."""

from amp_kit.motion import JointMotion, field, frame_rate, numbers, rotations
from ppo_kit.errors import KitError

WIDTH = 61


def read_quadruped(record: dict, notes: list[str]) -> JointMotion:
    duration = field(record, "FrameDuration")
    if isinstance(duration, bool) or not isinstance(duration, int | float) or not 1e-4 <= duration <= 1:
        raise KitError(f"`FrameDuration` is {duration!r:.40}: it must be seconds, from 0.0001 to 1")
    frames, fps = numbers(record, "Frames", None, WIDTH), frame_rate(1 / duration)
    notes.append(f"format: AMP_for_hardware, {len(frames)} frames at {fps:g} fps, Z up, metres")
    turn = rotations(frames[:, 3:7], "the root's rotation", scalar_first=False).as_matrix()
    loops = str(record.get("LoopMode")).lower() == "wrap"
    return JointMotion(fps, frames[:, :3], turn, frames[:, 7:19], None, False, "xyzw", loops=loops, legs="right-first")
