"""The tests compare numbers in float32 on the CPU, so they hide any GPU. `make test-gpu` runs those that need one."""

import os

if not os.environ.get("TEST_ON_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
