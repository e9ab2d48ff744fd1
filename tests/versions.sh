#!/usr/bin/env bash
# Tests the three scripts on the oldest and the newest versions that pyproject.toml allows, each in an environment of
# its own. The oldest are those of Isaac Sim, with conda-forge's small CPU build of torch, so they need micromamba.
#
#     tests/versions.sh [FOLDER for the environments, default .venv/versions] [oldest] [newest]
set -euo pipefail
cd "$(dirname "$0")/.."
folder=${1:-.venv/versions}
declare -A pins=(
  [oldest]="torch==2.7.0 numpy==1.26.4 gymnasium[mujoco]==1.1.0 tyro==1.0.0"
  [newest]="torch==2.14.1 gymnasium[mujoco]==1.4.0 tyro"
)
ends=("${@:2}")
((${#ends[@]})) || ends=(oldest newest)

for end in "${ends[@]}"; do
  venv=$folder/$end
  if [ "$end" = oldest ]; then
    [ -d "$venv" ] || micromamba create -qy -p "$venv" -c conda-forge python=3.11 pip "pytorch=2.7.0=cpu*" numpy=1.26.4
    CONDA_PREFIX=$(realpath "$venv")  # where this build of torch looks for headers when it compiles
    export CONDA_PREFIX
  else
    [ -d "$venv" ] || python3 -m venv "$venv"
  fi
  read -ra packages <<<"${pins[$end]}"
  "$venv/bin/python" -m pip install -q "${packages[@]}" \
    "mujoco<4.3" scipy tensorboard tqdm filelock onnxscript onnxruntime psutil pytest pytest-xdist hypothesis
  "$venv/bin/python" -m pytest tests/scripts tests/speed/test_{c_backend,compiled_training,cuda_graphs}.py \
    tests/algorithm/test_learning.py::test_the_other_scripts_reach_the_reference_s_weights
done
