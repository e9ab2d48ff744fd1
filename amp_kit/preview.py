"""Shows a clip on a body: a video, and a list of what the body cannot do."""

import copy
from collections.abc import Iterator
from pathlib import Path

import mujoco
import numpy as np

from amp_kit.clip import atomic
from amp_kit.floor import clearances, find_floor, solid_geoms
from amp_kit.models import robot_root
from ppo_kit.errors import KitError

LIMIT_TOLERANCE = 0.01  # radians, or metres for a slide
FLOOR_TOLERANCE = 0.01  # metres
VIDEO_FPS = 30


def find_problems(
    model: mujoco.MjModel, qpos: np.ndarray, fps: float, speed_limits: dict[int, float] | None = None
) -> list[str]:
    """One line for each joint beyond its range or its speed limit, and for each geom below the floor."""

    def when(excess: np.ndarray, tolerance: float) -> str:
        return f"at {excess.argmax() / fps:.2f} s; {(excess > tolerance).sum()} of {len(excess)} frames"

    problems = []
    for joint in map(model.joint, np.flatnonzero(model.jnt_limited)):
        (low, high), values = joint.range, qpos[:, joint.qposadr[0]]
        if joint.type[0] == mujoco.mjtJoint.mjJNT_BALL.value:  # limited in its angle of rotation
            values = 2 * np.arccos(np.minimum(np.abs(values), 1))
        excess = np.maximum(low - values, values - high)
        if excess.max() > LIMIT_TOLERANCE:
            problems.append(
                f"limit: {joint.name or joint.id} reaches {values[excess.argmax()]:.2f}, "
                f"outside [{low:.2f}, {high:.2f}] ({when(excess, LIMIT_TOLERANCE)})"
            )
    for joint, limit in ((model.joint(number), limit) for number, limit in (speed_limits or {}).items()):
        speeds = np.abs(np.diff(qpos[:, joint.qposadr[0]])) * fps
        if speeds.max() > limit:
            problems.append(f"speed: {joint.name} reaches {speeds.max():.1f}, over {limit:g} ({when(speeds, limit)})")
    if find_floor(model) is not None and (geoms := solid_geoms(model)):
        heights = clearances(model, qpos, geoms)[0]
        for geom, depth in zip(map(model.geom, geoms), -heights.T, strict=True):
            if depth.max() > FLOOR_TOLERANCE:
                name = geom.name or model.body(geom.bodyid[0]).name or f"geom {geom.id}"
                problems.append(
                    f"floor: {name} is {100 * depth.max():.1f} cm below it ({when(depth, FLOOR_TOLERANCE)})"
                )
        if heights.min() > 5 * FLOOR_TOLERANCE:
            problems.append(f"floor: the body never comes nearer to it than {100 * heights.min():.1f} cm")
    return problems


def reach(model: mujoco.MjModel, qpos: np.ndarray) -> float:
    """The radius about the robot's centre of mass that holds all of it, in these poses."""
    data, root, radius = mujoco.MjData(model), robot_root(model), 0.01
    geoms = model.body_rootid[model.geom_bodyid] == model.body_rootid[root]
    for pose in qpos[:: 1 + len(qpos) // 1000]:
        data.qpos[:] = pose
        mujoco.mj_kinematics(model, data)
        mujoco.mj_comPos(model, data)
        distances = np.linalg.norm(data.geom_xpos[geoms] - data.subtree_com[root], axis=1)
        radius = np.max(distances + model.geom_rbound[geoms], initial=radius)
    return float(radius)


def render_frames(model: mujoco.MjModel, qpos: np.ndarray, width: int = 320, height: int = 240) -> Iterator[np.ndarray]:
    """An RGB image of each pose, from the model's `track` camera, or else from one that follows the body."""
    model = copy.copy(model)
    model.vis.global_.offwidth, model.vis.global_.offheight = width, height
    model.vis.quality.shadowsize = model.vis.quality.offsamples = 0  # both are slow without a GPU
    data = mujoco.MjData(model)
    camera = mujoco.MjvCamera()
    radius = reach(model, qpos)  # a scene's own extent is whatever suited its author's viewer
    model.stat.extent = max(model.stat.extent, radius)  # the far clipping plane is a multiple of it
    camera.distance = 1.1 * radius / np.sin(np.radians(model.vis.global_.fovy) / 2)
    camera.azimuth, camera.elevation = 110, -12
    tracked = mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_CAMERA, "track") >= 0
    try:
        renderer = mujoco.Renderer(model, height, width)
    except Exception as error:  # each OpenGL backend fails in its own way
        raise KitError(f"cannot render ({error}): without a display, set MUJOCO_GL=egl or MUJOCO_GL=osmesa") from None
    with renderer:
        for pose in qpos:
            data.qpos[:] = pose
            mujoco.mj_fwdPosition(model, data)
            camera.lookat[:] = data.subtree_com[robot_root(model)]
            renderer.update_scene(data, "track" if tracked else camera)
            renderer.scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = False
            yield renderer.render()


def write_video(path: Path, model: mujoco.MjModel, qpos: np.ndarray, fps: float) -> None:
    """Films a clip in real time, at about 30 frames a second or fewer, as an mp4 or a GIF."""
    if path.suffix.lower() not in (".mp4", ".gif"):
        raise KitError(f"the video {path} must end in .mp4 or .gif")
    try:
        import imageio.v2 as imageio
        import imageio_ffmpeg  # noqa: F401
    except ImportError:
        raise KitError("video needs imageio: pip install imageio imageio-ffmpeg") from None
    stride = max(1, round(fps / VIDEO_FPS))
    gif = path.suffix.lower() == ".gif"
    timing: dict = {"duration": 1000 * stride / fps, "loop": 0} if gif else {"fps": fps / stride}
    frames = render_frames(model, qpos[::stride])
    first = next(frames)  # a missing renderer is reported before the encoder starts
    with atomic(path) as scratch, imageio.get_writer(scratch, **timing) as writer:
        writer.append_data(first)
        for image in frames:
            writer.append_data(image)
