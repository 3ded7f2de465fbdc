#!/usr/bin/env bash
# Makes the two recordings beside it. Its argument is a Python 3.7; `parity` must be on PATH.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
python=$(command -v "${1:-python3.7}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"$python" -m venv old
old/bin/pip install --quiet --no-deps mxnet-mkl==1.2.0 numpy==1.14.6 requests==2.18.4 \
  urllib3==1.22 chardet==3.0.4 idna==2.6 certifi

# One golden input in sixteen keeps the recordings small; the integers are added to them.
parity inputs -a softrelu -o golden.npy
old/bin/python -c "
import numpy as np
x = np.load('golden.npy')
np.save('x.npy', x[(np.arange(x.size) % 16 == 0) | ((x == np.rint(x)) & (abs(x) <= 128))])" 2>/dev/null
old/bin/python "$here/softrelu.py" x.npy mkldnn.npy native.npy

for kernel in mkldnn native; do
  parity record "$kernel.npy:library=mxnet-mkl,version=1.2.0,kernel=$kernel" \
    --inputs x.npy -a softrelu -o "$here/$kernel.parity"
done
