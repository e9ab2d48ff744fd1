"""An unpickler for arrays and plain data.

A pickle gets no real class or function, not even NumPy's, whose constructors can be made to read raw memory as
objects. It gets inert records of the calls that it asks for, and arrays are built from those afterwards.
"""

import io
import math
import operator
import pickle
import pickletools
import re
from typing import Any

import numpy as np

from ppo_kit.errors import KitError

ALLOWED = re.compile(
    r"numpy (ndarray|dtype)|numpy\._?core\.(multiarray (_reconstruct|scalar)|numeric _frombuffer)"
    r"|_codecs encode|(builtins|__builtin__) bytes"
)
MAX_DEPTH = 8


class Call:
    """A call that a pickle asked for, and the state that it gave the result."""

    name = ""
    state: Any = None

    def __init__(self, *args: Any):
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state


class CheckedFile:
    """Gives an unpickler only opcodes that a dry run has passed.

    The unpickler allocates what lengths and memo indices ask for, and the dry run holds both to the file's size. It
    keeps in step with the unpickler, because joblib puts raw bytes between the opcodes.
    """

    def __init__(self, content: bytes, start: int = 0):
        self.content, self.at, self.ahead = content, start, io.BytesIO(content)
        self.ahead.seek(start)
        self.opcodes = pickletools.genops(self.ahead)  # type: ignore[arg-type]

    def read(self, size: int) -> bytes:
        while self.ahead.tell() < self.at + size:
            opcode, argument, _ = next(self.opcodes)
            if opcode.name.endswith("PUT") and int(argument or 0) > len(self.content):
                raise ValueError("memo index out of range")
        self.at += size
        return self.content[self.at - size : self.at]

    def readline(self) -> bytes:
        return self.read(self.content.index(b"\n", self.at) + 1 - self.at)

    def read_raw(self, size: int) -> bytes:
        if self.ahead.tell() != self.at or not 0 <= size <= len(self.content) - self.at:
            raise ValueError("an array is out of place, or longer than the file")
        self.at += size
        return self.ahead.read(size)


def joblib_array(file: CheckedFile, state: dict) -> Any:
    """The array that follows joblib's description of it."""
    dtype, shape = state["dtype"], state["shape"]
    if dtype.args[0].startswith("O"):  # a pickle of its own
        inner = CheckedFile(file.content, file.at)
        array = CheckedUnpickler(inner).load()
        file.read_raw(inner.at - file.at)
        return array
    if state.get("numpy_array_alignment_bytes"):
        file.read_raw(file.read_raw(1)[0])
    size = math.prod(map(operator.index, shape[:64])) * as_array(dtype, (0,), False, b"").itemsize
    return as_array(dtype, shape, state["order"] == "F", file.read_raw(size))


class PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return lambda: {}
        if not ALLOWED.fullmatch(f"{module} {name}"):
            raise KitError(f"the pickle asks for {module}.{name}, and only arrays and plain data are allowed")
        return type(name, (Call,), {"name": name})


class CheckedUnpickler(PlainUnpickler):
    """Reads from a checked file, and knows joblib's arrays too."""

    def __init__(self, file: CheckedFile):
        super().__init__(file, encoding="latin-1")
        self.file = file

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) != ("joblib.numpy_pickle", "NumpyArrayWrapper"):
            return super().find_class(module, name)
        file = self.file

        class Wrapper(Call):
            name = "joblib"

            def __setstate__(self, state: Any) -> None:
                self.state = joblib_array(file, state)

        return Wrapper


def as_bytes(value: Any) -> bytes:
    if isinstance(value, Call):  # protocols 0 to 2 store bytes as text
        value = value.args[0] if value.args else b""
    return value.encode("latin-1") if isinstance(value, str) else bytes(memoryview(value))


def as_array(dtype: Call, shape: tuple[int, ...], fortran: bool, content: Any) -> Any:
    """An array of numbers or text. For one of objects, the list of its rows, or its only item if it has no axes."""
    code, order = dtype.args[0], dtype.state[1]
    if not re.fullmatch(r"[<>|=][biufSUO]\d{1,4}", order + code):
        raise KitError(f"the pickle holds an array of type {code!r:.20}, which is neither numbers nor text")
    if code[0] == "O":
        rows = list(content)
        for size in reversed(shape[1:]):
            rows = [rows[i : i + size] for i in range(0, len(rows), size)]
        return rows if shape else rows[0]
    array = np.frombuffer(as_bytes(content), order + code)
    if code[0] == "U" and array.view(order + "u4").max(initial=0) > 0x10FFFF:
        raise KitError("the pickle holds text that is not Unicode")
    return array.reshape(shape, order="F" if fortran else "C")


def build(call: Call) -> Any:
    if call.name == "joblib":
        return build(call.state) if isinstance(call.state, Call) else call.state
    if call.name == "_reconstruct":
        _, shape, dtype, fortran, content = call.state
        return as_array(dtype, shape, fortran, content)
    if call.name == "_frombuffer":
        content, dtype, shape, order = call.args
        return as_array(dtype, shape, order == "F", content)
    if call.name == "scalar":
        return as_array(call.args[0], (), False, call.args[1]).item()
    if call.name in ("encode", "bytes"):
        return as_bytes(call)
    raise KitError(f"the pickle holds a bare {call.name}, and only arrays and plain data are allowed")


def load_plain(content: bytes) -> Any:
    """Unpickles dicts, lists, numbers, text and NumPy arrays of them. Tuples come back as lists."""
    budget = 4 * len(content) + 1_000_000  # shared references must not unfold into far more than the file holds

    def resolve(value: Any, depth: int) -> Any:
        nonlocal budget
        value = build(value) if isinstance(value, Call) else value
        budget -= 1 + (math.prod(value.shape) if isinstance(value, np.ndarray) else 0)
        budget -= len(value) if isinstance(value, str | bytes) else 0
        if budget < 0 or depth > MAX_DEPTH:
            raise KitError("the pickle is nested too deeply, or repeats itself without end")
        if isinstance(value, dict):
            return {resolve(key, depth + 1): resolve(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [resolve(item, depth + 1) for item in value]
        if value is None or isinstance(value, int | float | str | bytes | np.ndarray):
            return value
        raise KitError(f"the pickle holds a {type(value).__name__}, and only arrays and plain data are allowed")

    try:
        return resolve(CheckedUnpickler(CheckedFile(content)).load(), 0)
    except KitError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise KitError(f"the pickle is cut off or damaged ({error!s:.100})") from None
