"""A maker's URDF as an MJCF model: its meshes are found, its base floats, and its fixed links are fused."""

from pathlib import Path
from xml.etree import ElementTree

import mujoco

READABLE = ".stl", ".obj", ".msh"
TIMESTEP = 0.005  # a URDF has none


def parse(path: str) -> ElementTree.Element:
    try:
        return ElementTree.parse(path).getroot()
    except (OSError, ElementTree.ParseError, LookupError) as error:
        raise ValueError(str(error)) from None


def find_mesh(name: str, folder: Path) -> Path | None:
    """A name such as package://robot/meshes/hip.stl starts from a folder that only ROS knows, so each is tried."""
    parts = Path(name.split("://")[-1].replace("\\", "/")).parts
    starts = folder, folder / "meshes", *folder.parents[:3]
    places = (start.joinpath(*parts[i:]) for i in range(len(parts)) for start in starts)
    return next((place for place in places if place.is_file() and place.suffix.lower() in READABLE), None)


def read_urdf(path: str, visuals: bool) -> mujoco.MjSpec:
    """Unless all of its visual meshes can be read, the collision shapes are shown in their place."""
    robot, folder = parse(path), Path(path).resolve().parent
    for kind in ("visual", "collision"):
        for mesh in robot.iterfind(f"link/{kind}/geometry/mesh"):
            found = find_mesh(name := mesh.get("filename", ""), folder)
            if kind == "collision" and not found:
                raise ValueError(f"the collision mesh {name} is not near it, or is none of {', '.join(READABLE)}")
            visuals = visuals and bool(found)
            mesh.set("filename", str(found))
    for parent, kind in [(robot, "mujoco"), *((link, "visual") for link in robot.iterfind("link") if not visuals)]:
        for unwanted in parent.findall(kind):
            parent.remove(unwanted)
    options = dict(strippath="false", balanceinertia="true", discardvisual="false", fusestatic="true")
    ElementTree.SubElement(ElementTree.SubElement(robot, "mujoco"), "compiler", options)

    spec = mujoco.MjSpec.from_string(ElementTree.tostring(robot, "unicode"))
    if not spec.worldbody.first_body():
        raise ValueError("it has no link but the world")
    if not any(joint.type == mujoco.mjtJoint.mjJNT_FREE for joint in spec.joints):
        spec.worldbody.first_body().add_freejoint(name="floating_base")
    for geom in spec.geoms:
        geom.group = 3 if visuals and geom.contype else geom.group  # which is not drawn
    spec.option.timestep = TIMESTEP
    spec.compile()
    return mujoco.MjSpec.from_string(spec.to_xml())  # in which the bodies are numbered as in the fused model


def top_speeds(path: str) -> dict[str, float]:
    """MuJoCo reads a joint's `effort`, and not its `velocity`."""
    limits = {joint.get("name", ""): joint.find("limit") for joint in parse(path).iterfind("joint")}
    speeds = {name: float(limit.get("velocity") or 0) for name, limit in limits.items() if limit is not None}
    return {name: speed for name, speed in speeds.items() if speed > 0}
