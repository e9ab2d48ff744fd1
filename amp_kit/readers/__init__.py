"""Reads a motion file of any supported format, telling the formats apart by content."""

import importlib.util
import json
import zlib
from pathlib import Path

from amp_kit.motion import MAX_BYTES, BodyMotion, JointMotion
from amp_kit.readers.bvh import Skeleton, read_bvh
from amp_kit.readers.deepmimic import read_deepmimic
from amp_kit.readers.foreign import unknown_content
from amp_kit.readers.isaaclab import read_isaaclab
from amp_kit.readers.pickled import read_pickled
from amp_kit.readers.quadruped import read_quadruped
from amp_kit.readers.table import find_separator, read_table
from ppo_kit.errors import KitError


def deepmimic_clips() -> dict[str, Path]:
    """The humanoid clips in the installed pybullet package, by name."""
    package = importlib.util.find_spec("pybullet_data")
    if package is None or package.origin is None:
        raise KitError("DeepMimic's clips come with pybullet: install the `mocap` extra, or `pip install pybullet`")
    folder = Path(package.origin).parent / "data" / "motions"
    paths = [*folder.glob("humanoid3d_*.txt"), *folder.glob("walker/*.txt")]
    return {path.stem.removeprefix("humanoid3d_"): path for path in paths}


def locate(source: str) -> Path:
    """The file itself, or for `deepmimic:NAME` that clip in pybullet."""
    if not source.startswith("deepmimic:"):
        return Path(source)
    clips, name = deepmimic_clips(), source.removeprefix("deepmimic:")
    if name not in clips:
        raise KitError(f"pybullet has no such clip; it has {', '.join(sorted(clips))}")
    return clips[name]


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            large = path.stat().st_size > MAX_BYTES
            content = b"" if large else file.read(MAX_BYTES + 1)  # a pipe has no size
    except OSError as error:
        raise KitError(f"cannot read the file: {error.strerror}") from None
    if large or len(content) > MAX_BYTES:
        raise KitError(f"the file is larger than the limit of {MAX_BYTES >> 20} MB: split the recording")
    return content


def inflate(content: bytes) -> bytes:
    """Undoes zlib or gzip, as joblib's `compress` applies them."""
    stream = zlib.decompressobj(zlib.MAX_WBITS | 32)
    try:
        content = stream.decompress(content, MAX_BYTES)
    except zlib.error as error:
        raise KitError(f"the compressed file is damaged ({error})") from None
    if not stream.eof:
        raise KitError(f"the compressed file is cut off, or unpacks to more than the limit of {MAX_BYTES >> 20} MB")
    return content


def read_json(text: str) -> dict:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise KitError(f"line {error.lineno}: the JSON is broken or cut off ({error.msg})") from None
    except (RecursionError, ValueError):
        raise KitError("the JSON is nested too deeply, or holds an endless number") from None


def read_motion(
    content: bytes, human: bool, notes: list[str], fps: float | None = None
) -> Skeleton | BodyMotion | JointMotion:
    """What a file holds. `human` says that the target is the humanoid, and `fps` is for a file that has no rate.

    What was detected is appended to `notes`.
    """
    if content.startswith((b"\x1f\x8b", b"x\x01", b"x^", b"x\x9c", b"x\xda")):
        content = inflate(content)
    if content.startswith(b"PK"):
        return read_isaaclab(content, human, notes, fps)
    if content.startswith((b"\x93NUMPY", b"\x80", b"(d", b"}q")):
        return read_pickled(content, notes, fps)
    text = content.decode(json.detect_encoding(content), errors="replace")
    if text.lstrip().startswith("{"):
        record = read_json(text)
        return read_quadruped(record, notes) if "FrameDuration" in record else read_deepmimic(record, notes)
    if "hierarchy" in text[:4096].lower():
        return read_bvh(text, notes)
    if separator := find_separator(text):
        return read_table(text, separator, notes, fps)
    raise unknown_content(content, text)
