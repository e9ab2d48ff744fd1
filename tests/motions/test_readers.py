"""Files as people save them, broken files, and hostile ones."""

import collections
import gzip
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

from amp_kit.readers.unpickle import load_plain
from ppo_kit.errors import KitError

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


TABLE = kit.table(limp()[:12])
HEADER = ",".join(["x", "y", "z", "qx", "qy", "qz", "qw", *kit.HINGES]) + "\n"
RESAVINGS = {
    "spreadsheet": lambda text: "\ufeff" + text.replace("\n", ",,\r\n") + ",,,\r\n",
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "UTF-16 with tabs": lambda text: text.replace(",", "\t").encode("utf-16"),
    "aligned by spaces": lambda text: "# a comment\n" + text.replace(",", "   "),
    "quoted": lambda text: re.sub(r"[^,\n]+", r'"\g<0>"', text),
    "title and header": lambda text: "A walk\n\n" + HEADER + text,
    "named columns in another order": lambda text: re.sub(r"(?m),([^,\n]+),([^,\n]+)$", r",\2,\1", HEADER + text),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("name", RESAVINGS)
def test_a_resaved_csv_gives_the_same_clip(tmp_path, name):
    ours, plain = (convert(tmp_path, text, fps=30).qpos for text in (RESAVINGS[name](TABLE), TABLE))
    np.testing.assert_array_equal(ours, plain)


def npy(value):
    file = io.BytesIO()
    np.save(file, value)
    return file.getvalue()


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
    "two skeletons": (
        BVH.replace("JOINT LeftHand", "JOINT one:LeftHand").replace("JOINT Head", "JOINT other:LeftHand"),
        "could each be left_wrist",
    ),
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
    "cut joblib": (kit.by_joblib()[:3000], "cut off"),
    "cut compressed joblib": (kit.dumped(np.arange(999), compress=3)[:-50], "cut off"),
    "npz without rotations": (kit.npz(joint_pos=0, body_pos_w=0), "`body_quat_w` is missing"),
    "no bodies": (kit.mjlab(body_pos_w=np.zeros((73, 0, 3))), "no body"),
    "narrow frames": (pickle.dumps({"fps": 30, "loop_mode": 0, "frames": np.zeros((9, 4))}), r"shape \(9, 4\)"),
    "CSV without a rate": (TABLE, "give --fps"),
    "cut CSV": (TABLE[:-100], "line 12: 2[0-9] numbers.*35.*cut off"),
    "empty cell": (TABLE + TABLE.replace(",", ",,", 1), "line 13, column 2: '' is not a number"),
    "spreadsheet error": ("#REF!" + TABLE[TABLE.index(",") :], "line 1, column 1: '#REF!'"),
    "NaN in CSV": (TABLE + "0," * 34 + "nan", "nan at frame 12, column 34"),
    "timed rows": ("".join(f"{i / 30},{row}\n" for i, row in enumerate(TABLE.split())), "no time before"),
    "AMASS": (kit.npz(poses=0, trans=0, gender={}), "has poses, trans, gender.*AMASS.*GMR"),
    "poselib": (
        npy(collections.OrderedDict(rotation={}, root_translation={}, skeleton_tree={})),
        "IsaacGymEnvs.*Isaac Lab",
    ),
    "ASAP": (kit.dumped({"kick": {"root_trans_offset": np.ones(3), "pose_aa": 0, "root_rot": 0}}), "ASAP.*root_pos"),
    "unknown keys": (pickle.dumps({"a": 1, "b": 2}), "has a, b, so it is none of the formats.*root_pos"),
    "PyTorch": (kit.npz(**{"clip/data.pkl": 0}), "PyTorch"),
    "FBX": (b"Kaydara FBX Binary  \0", "FBX.*BVH"),
    "LFS pointer": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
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
    for limit, content in [
        ("readers.isaaclab.MAX_BYTES", bomb.getvalue()),
        ("readers.MAX_BYTES", BVH),
        ("readers.MAX_BYTES", gzip.compress(bytes(5000))),
    ]:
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


@pytest.mark.parametrize("write", [kit.gmr, kit.amp_rsl_rl, kit.by_joblib])
@pytest.mark.parametrize("wrap", [lambda call: call, lambda call: np.array([call])], ids=["bare", "in an array"])
def test_nothing_in_a_pickle_runs(tmp_path, write, wrap):
    with pytest.raises(KitError, match=r"asks for \w+\.mkdir"):
        convert(tmp_path, write(extra=wrap(Reduces(os.mkdir, (str(tmp_path / "ran"),)))))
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


@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(
    array=st_numpy.arrays(
        st.sampled_from(["<f4", ">f8", "<i8", "u1", "?", "<U3"]), st_numpy.array_shapes(min_dims=0, min_side=0)
    ),
    protocol=st.integers(0, pickle.HIGHEST_PROTOCOL),
    dump=st.sampled_from([pickle.dumps, lambda value, protocol: kit.dumped(value, protocol=max(protocol, 2))]),
)
def test_arrays_and_plain_data_survive_every_pickle_protocol_and_joblib(array, protocol, dump):
    plain = {"names": ["a", "é"], "fps": np.float32(30), "none": None, "objects": np.array(["x", 1], object)}
    loaded = load_plain(dump(collections.OrderedDict(plain, c=array, fortran=array.T), protocol=protocol))
    np.testing.assert_array_equal(loaded.pop("c"), array)
    np.testing.assert_array_equal(loaded.pop("fortran"), array.T)
    assert loaded == plain | {"objects": ["x", 1]}


@pytest.mark.parametrize("compress", [3, 9, ("gzip", 3)])
def test_a_compressed_joblib_file_gives_the_same_clip(tmp_path, compress):
    content = kit.dumped(pickle.loads(kit.gmr()), compress=compress)
    np.testing.assert_array_equal(convert(tmp_path, content).qpos, convert(tmp_path, kit.gmr()).qpos)


def test_a_memo_index_beyond_the_file_is_refused_after_an_array_too():
    with pytest.raises(KitError, match="memo index"):
        load_plain(kit.dumped(np.zeros(3), protocol=3)[:-1] + b"r\0\0\1\0.")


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
    fps = kit.FPS if name == "CSV" else None
    for seed in range(int(os.environ.get("FUZZ_CASES", 100))):
        try:
            result = convert(
                tmp_path, mutate(content, random.Random(seed)), (kit.MODEL, kit.PLANAR)[seed % 4 == 3], fps=fps
            )
        except KitError:
            continue
        assert np.isfinite(result.qpos).all() and len(result.qpos) >= 2, seed
