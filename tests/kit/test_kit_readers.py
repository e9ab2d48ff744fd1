"""Files as people save them, broken files, and hostile ones."""

import collections
import io
import json
import os
import pickle
import random
import re
import zipfile

import kit_samples as kit
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as st_numpy
from kit_samples import convert, limp

from amp_kit.errors import KitError
from amp_kit.readers.unpickle import load_plain

BVH = kit.bvh(limp()[:12])
LINES = BVH.splitlines()
COUNT_LINE = LINES.index("Frames: 12") + 1
RESPELLINGS = {
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "BOM": lambda text: "\ufeff" + text,
    "UTF-16": lambda text: text.encode("utf-16"),
    "Latin-1 name": lambda text: text.replace("Spine", "Rücken").encode("latin-1"),
    "tabs": lambda text: text.replace(" ", "\t"),
    "blank lines": lambda text: "\n" + text.replace("\n", " \n\n"),
    "lower case": str.lower,
    "upper case": str.upper,
    "namespace": lambda text: re.sub("(ROOT|JOINT) ", r"\1 mixamorig:", text),
    "glued prefix": lambda text: re.sub("(ROOT|JOINT) ", r"\1 mixamorig", text),
    "braces on the line": lambda text: text.replace("\n{", " {"),
    "no last newline": str.strip,
}


@pytest.mark.parametrize("name", RESPELLINGS)
def test_a_respelled_bvh_gives_the_same_clip(tmp_path, name):
    np.testing.assert_array_equal(convert(tmp_path, RESPELLINGS[name](BVH)).qpos, convert(tmp_path, BVH).qpos)


def with_value(word):
    """The sample with the first rotation of Spine in the last frame replaced."""
    words = LINES[-1].split()
    return "\n".join([*LINES[:-1], " ".join([*words[:6], word, *words[7:]])])


def deepmimic_with(frame, column, value):
    record = json.loads(kit.deepmimic())
    record["Frames"][frame][column : column + len(value)] = value
    return json.dumps(record)


BROKEN = {
    "empty": ("", "is empty"),
    "other text": ("time,x,y\n0,1,2\n", "none of the formats"),
    "cut in the header": ("\n".join(LINES[:20]), "line 20.*cut off"),
    "cut in a frame": (BVH[:-100], f"line {len(LINES)}.*cut off"),
    "too few frames": ("\n".join(LINES[:-2]), f"line {COUNT_LINE}.*says 12, but 10"),
    "too many frames": (BVH.replace("Frames: 12", "Frames: 11"), f"line {COUNT_LINE}.*says 11, but 12"),
    "NaN": (with_value("nan"), f"line {len(LINES)}: Spine zrotation is nan"),
    "decimal comma": (with_value("1,5"), f"line {len(LINES)}: '1,5'.*decimal"),
    "no frame time": (BVH.replace("0.033333\n", "0\n", 1), f"line {COUNT_LINE + 1}: Frame Time"),
    "unknown channel": (BVH.replace("Xposition", "Wposition"), "line 5: CHANNELS"),
    "no offset": (BVH.replace("OFFSET 0 0 0\n", "", 1), r"line \d+.*OFFSET"),
    "two skeletons": (BVH.replace("JOINT Head", "JOINT other:LeftHand"), "could each be left_wrist"),
    "cut JSON": (kit.deepmimic()[:5000], r"line \d+.*cut off"),
    "NaN in JSON": (deepmimic_with(3, 7, [float("nan")]), "nan at frame 3, column 7"),
    "zero quaternion": (deepmimic_with(3, 8, [0] * 4), "torso at frame 3"),
    "zero duration": (deepmimic_with(3, 0, [0]), "frame 3 lasts"),
    "another character": (deepmimic_with(2, 44, [0]), "frame 2 has 45"),
    "cut npz": (kit.isaaclab()[:-50], "cut off"),
    "pickle in an npz": (kit.isaaclab(fps={"a": 1}), "pickled"),
    "converted already": (kit.isaaclab(qpos=0), "already a motion file"),
    "cut pickle": (kit.gmr()[:-50], "cut off"),
    "missing key": (pickle.dumps({"root_pos": 1}), "`dof_pos` is missing"),
    "fewer root frames": (kit.gmr(root_pos=np.zeros((5, 3))), r"`root_pos` has shape \(5, 3\)"),
    "bad fps": (kit.gmr(fps="30"), "frame rate is '30'"),
    "ragged rows": (kit.amp_rsl_rl(root_position=[[0, 0, 0], [0]]), "unequal"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_gets_a_message_with_the_place(tmp_path, name):
    content, message = BROKEN[name]
    with pytest.raises(KitError, match=rf"motion\.dat: .*{message}"):
        convert(tmp_path, content)


def test_size_limits_hold(tmp_path, monkeypatch):
    bomb = io.BytesIO()
    with zipfile.ZipFile(bomb, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("fps.npy", bytes(5000))
    for limit, content in [("readers.isaaclab.MAX_BYTES", bomb.getvalue()), ("readers.MAX_BYTES", BVH)]:
        with monkeypatch.context() as patch, pytest.raises(KitError, match="limit"):
            patch.setattr(f"amp_kit.{limit}", 1000)
            convert(tmp_path, content)
    monkeypatch.setattr("amp_kit.motion.MAX_FRAMES", 10)
    for write in kit.WRITERS.values():
        with pytest.raises(KitError, match="limit"):
            convert(tmp_path, write())


class Reduces:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("write", [kit.gmr, kit.amp_rsl_rl])
def test_nothing_in_a_pickle_runs(tmp_path, write):
    with pytest.raises(KitError, match=r"asks for \w+\.mkdir"):
        convert(tmp_path, write(extra=Reduces(os.mkdir, (str(tmp_path / "ran"),))))
    assert not (tmp_path / "ran").exists()


def test_a_pickle_cannot_misuse_numpy_or_unfold_without_end():
    endless, wide = [], [0]
    endless.append(endless)
    for _ in range(7):
        wide = [wide] * 100
    raw_pointers = Reduces(np.ndarray, ((1,), np.dtype(object), b"\x01" * 8))
    for value in (raw_pointers, Reduces(np.load, ("file",)), np.zeros(2, "i4,O"), endless, wide):
        with pytest.raises(KitError):
            load_plain(pickle.dumps(value))


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    array=st_numpy.arrays(
        st.sampled_from(["<f4", ">f8", "<i8", "u1", "?", "<U3"]), st_numpy.array_shapes(min_dims=0, min_side=0)
    ),
    protocol=st.integers(0, pickle.HIGHEST_PROTOCOL),
)
def test_arrays_and_plain_data_survive_every_pickle_protocol(array, protocol):
    plain = {"names": ["a", "é"], "fps": np.float32(30), "none": None, "objects": np.array(["x", 1], object)}
    loaded = load_plain(pickle.dumps(collections.OrderedDict(plain, c=array, fortran=array.T), protocol))
    np.testing.assert_array_equal(loaded.pop("c"), array)
    np.testing.assert_array_equal(loaded.pop("fortran"), array.T)
    assert loaded == plain | {"objects": ["x", 1]}


def mutate(content, rng):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at = int(len(content) * rng.random() ** 2)  # headers get more than their share
        words = [b"", b"-", b"0", b"1e308", b"1e8", b"nan", b"{", b"}", b"\n", b"[]", b"null", rng.randbytes(1)]
        word = rng.choice([*words, content[at // 2 : at // 2 + 30]])
        content[at : at + rng.choice([len(word), len(word), 0, 1, 8, 200])] = word
    return bytes(content)


@pytest.mark.filterwarnings("ignore:Reading `.npy`")
@pytest.mark.parametrize("name", kit.WRITERS)
def test_a_mutated_file_converts_or_is_refused_and_never_crashes(tmp_path, name):
    content = kit.WRITERS[name]() if name == "Isaac Lab" else kit.WRITERS[name](limp()[:4])
    content = content.encode() if isinstance(content, str) else content
    for seed in range(int(os.environ.get("FUZZ_CASES", 100))):
        try:
            result = convert(tmp_path, mutate(content, random.Random(seed)), (kit.MODEL, kit.PLANAR)[seed % 2])
        except KitError:
            continue
        assert np.isfinite(result.qpos).all() and len(result.qpos) >= 2, seed
