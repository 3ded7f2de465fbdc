"""Runs MXNet's softrelu on a .npy file: python softrelu.py x.npy mkldnn.npy native.npy

MXNet 1.2.0 gives 1-, 2- and 4-D input to MKL-DNN, and 3-D input to its own kernel.
"""

import sys

import mxnet as mx
import numpy as np

inputs, through_mkldnn, through_native = sys.argv[1:]
x = np.load(inputs)
for path, shape in ((through_mkldnn, (1, -1)), (through_native, (1, 1, -1))):
    y = mx.nd.Activation(mx.nd.array(x.reshape(shape), dtype=x.dtype), act_type="softrelu")
    np.save(path, y.asnumpy().ravel())
