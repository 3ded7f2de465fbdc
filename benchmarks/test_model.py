"""`parity model` on MiniLM, which it downloads: the time, and memory against the batches."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

TOKENS = 128


@pytest.mark.parametrize("rows", [8, 32, 128])
def test_minilm(benchmark, tmp_path, rows):
    model = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ids = np.random.default_rng(0).integers(1000, 30000, (rows, TOKENS))
    np.savez(tmp_path / "in.npz", input_ids=ids, attention_mask=0 * ids + 1, token_type_ids=0 * ids)
    command = [Path(sys.executable).with_name("parity"), "model", model, "--inputs", "in.npz"]

    def run():
        process = subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        assert os.waitstatus_to_exitcode(status) == 1
        benchmark.extra_info["MB"] = usage.ru_maxrss // 1024
        print(f"\n{rows} rows of {TOKENS} tokens: the largest process has {usage.ru_maxrss // 1024} MB")

    benchmark.pedantic(run, rounds=1)
