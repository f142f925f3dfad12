"""Imported once by the process that `launching.fork` forks from: all that a start of train.py would wait for."""

import gc
import importlib
import os

import deepspeed

FAMILIES = ("qwen2_5_vl", "qwen3_vl", "idefics3")
for name in (
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "matplotlib.backends.backend_agg",
    "matplotlib.figure",
    "peft",
    "scipy.optimize",
    "tests.launching",
    "transformers.models.qwen3_5.modeling_qwen3_5",
    "transformers.models.auto.processing_auto",
    *(f"transformers.models.{family}.{part}_{family}" for family in FAMILIES for part in ("modeling", "processing")),
):
    importlib.import_module(name)
dict(deepspeed.ops.__compatible_ops__)  # the first look at this probes the machine

gc.freeze()  # or each of DeepSpeed's collections would walk, and so copy, all that was imported
if hasattr(os, "SCHED_BATCH"):  # ranks on few cores exchange tensors twice as fast if they do not preempt each other
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
