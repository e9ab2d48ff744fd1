"""Whether a script's own code for single envs has been edited. A vector env in its place would skip the edit."""

import functools
import hashlib
import re
from pathlib import Path

# The end of `make_envs` and all of `Envs`; `Layout.write`.
PARTS = r"return vector\b.*?\ndef leaves\(|def write\(self, row.*?def select\("
UNEDITED = {"e5d6d4e39bcb07e1"}  # of every release


def fingerprint(source: str) -> str:
    code = re.sub(r"#.*|\s", "", "".join(re.findall(PARTS, source, re.DOTALL)))
    return hashlib.sha256(code.encode()).hexdigest()[:16]


@functools.cache  # the file may change during a run
def is_edited(path: str, envs_class: type) -> bool:
    return fingerprint(Path(path).read_text(encoding="utf-8")) not in UNEDITED
