"""Compiles a script's own functions, and checks them against eager PyTorch.

| File | Job |
|---|---|
| compiled.py | a function that is traced when it is called, and what happens when the check fails |
| rows.py | one that is called once on a whole batch |
| program.py | one trace of it |
| state.py | the tensors and flags that its arguments hold |
| scan.py | a dry run that finds what it reads, and whether a trace can stand for it |
| check.py | the comparison with eager |
| c_backend.py | our back end, for a CPU. It goes through the next four rows. |
| simplify.py, transcript.py, torch_call.py | from torch's operations to formulas, or to calls of torch |
| cuts.py, schedule.py | pieces of rows, and chains of operations for threads |
| kernels.py, source.py | the C of a loop, and of a whole function |
| prelude.c, runtime.c | maths; the matrix product and the threads |
| torch_backend.py, graphs.py | torch's back end, for a GPU, and CUDA graphs |
| cache.py | libraries on disk |
"""

from ppo_kit.compiler.cache import is_installed
from ppo_kit.compiler.compiled import Compiled, checked
from ppo_kit.compiler.rows import RowByRow, with_methods

__all__ = ["Compiled", "RowByRow", "checked", "is_installed", "with_methods"]
