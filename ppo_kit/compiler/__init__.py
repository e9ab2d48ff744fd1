"""Compiles a script's own functions, and checks them against eager PyTorch.

| File | Job |
|---|---|
| compiled.py | a function that is traced when it is called, and what happens when the check fails |
| rows.py | one that is called once on a whole batch |
| program.py | one trace of it |
| state.py | the tensors and flags that its arguments hold |
| scan.py | a dry run that finds what it reads, and whether a trace can stand for it |
| check.py | the comparison with eager |
| simplify.py, transcript.py, schedule.py, kernels.py, c_backend.py | our back end, from torch's operations to C |
| torch_backend.py, graphs.py | torch's back end, and CUDA graphs |
| cache.py | libraries on disk |
"""

from ppo_kit.compiler.cache import is_installed
from ppo_kit.compiler.compiled import Compiled, checked
from ppo_kit.compiler.rows import RowByRow, with_methods

__all__ = ["Compiled", "RowByRow", "checked", "is_installed", "with_methods"]
