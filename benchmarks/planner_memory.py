"""Compares the report's peak memory with the bytes that a call takes from glibc's malloc.

Each processor has a CPU device of its own, and buffers are not pooled. The measured figure is the
most that a sampling thread sees in use, less what remains once the variables are gone, divided by
the number of processors. Arguments choose models by name.
"""

import ctypes
import gc
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow as tf

import namedmesh as nm

DEVICES = 4
TENSOR = "heads:x,ff:x,vocab:x"
CASES = [
    ("mlp", "x:1", ""),
    ("mlp", "x:2", "batch:x"),
    ("mlp", "x:2", "hidden:x"),
    ("mlp", "x:4", "batch:x,embed:x"),
    ("mlp", "x:2,y:2", "batch:y,hidden:x"),
    ("long", "x:1", ""),
    ("long", "x:2", "batch:x"),
    ("long", "x:2", TENSOR),
    ("long", "x:2", f"{TENSOR},length:x"),
    ("long", "x:4", "batch:x,embed:x"),
    ("wide", "x:1", ""),
    ("wide", "x:2", "batch:x"),
    ("wide", "x:2", TENSOR),
    ("wide", "x:4", "batch:x,embed:x"),
    ("wide", "x:2,y:2", f"batch:y,{TENSOR},embed:y"),
    ("scan", "x:1", ""),
    ("scan", "x:2", "hidden:x"),
    ("scan", "x:4", "batch:x,embed:x"),
    ("decode", "x:1", ""),
    ("decode", "x:2", "batch:x"),
    ("decode", "x:2", TENSOR),
]


class MallocInfo(ctypes.Structure):
    NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = [(name, ctypes.c_size_t) for name in NAMES.split()]


mallinfo2 = ctypes.CDLL(None).mallinfo2
mallinfo2.restype = MallocInfo


def bytes_in_use():
    info = mallinfo2()
    return info.uordblks + info.hblkhd


def problem(name):
    """A training step or a decoding loop, and its argument."""
    random = np.random.default_rng(0)
    if name == "decode":
        model = nm.models.Transformer(256, 256, 4, layers=3)
        prompts = nm.tensor(random.integers(256, size=(128, 1)), "batch length", "int32")
        return lambda ids: model.sample(ids, 48).ids, prompts
    if name in ("mlp", "scan"):
        embed, hidden, layers = nm.dims(embed=256, hidden=1024, layers=6)

        def block(x, name):
            h = nm.relu(nm.layers.dense(x, hidden, name=f"{name}/in"))
            return nm.layers.dense(h, embed, name=f"{name}/out"), None

        def loss(x):
            if name == "scan":
                x, _ = nm.scan(lambda x, _: block(x, "all"), x, None, layers, stack_variables=True)
            else:
                for layer in range(3):
                    x, _ = block(x, f"layer_{layer}")
            return nm.reduce_mean(nm.square(x))

        x = nm.tensor(random.normal(size=(512, 256)), "batch embed", "float32")
    else:
        embed, batch, length = {"long": (128, 8, 256), "wide": (512, 4, 64)}[name]
        model = nm.models.Transformer(2048, embed, 4, ff=4 * embed, layers=3)

        def loss(ids):
            logits = model(ids)
            return nm.reduce_mean(nm.layers.softmax_cross_entropy_with_logits(logits, ids, "vocab"))

        x = nm.tensor(random.integers(2048, size=(batch, length)), "batch length", "int32")
    return lambda x: nm.optimizers.AdamW().minimize(loss(x)), x


def measure(name, shape, layout):
    fn, x = problem(name)
    count = nm.Mesh(shape).shape.size
    mesh = nm.Mesh(shape, layout, devices=tf.config.list_logical_devices("CPU")[:count])
    step = mesh.compile(fn)
    predicted = step.report(x).peak_bytes
    step(x)
    gc.collect()
    peak = 0
    with ThreadPoolExecutor(1) as pool:
        steps = pool.submit(lambda: [step(x) for _ in range(2)])
        while not steps.done():
            peak = max(peak, bytes_in_use())
            # Counting locks the heap, so the step gets only this far between two samples.
            time.sleep(2e-3)
    steps.result()
    for stored in mesh.variables.stored.values():
        for variable in stored.variables:
            tf.raw_ops.AssignVariableOp(resource=variable.handle, value=tf.zeros(0, stored.dtype))
    return predicted, (peak - bytes_in_use()) / count


def main():
    os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "false"
    # As on real devices, all processors are inside a stretch at the same time.
    tf.config.threading.set_inter_op_parallelism_threads(DEVICES)
    tf.config.set_visible_devices([], "GPU")
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(
        cpu, [tf.config.LogicalDeviceConfiguration()] * DEVICES
    )
    print(f"{'model':6} {'mesh':8} {'layout':38} {'predicted':>9} {'measured':>9}  error")
    for name, shape, layout in CASES:
        if name in (sys.argv[1:] or [name]):
            predicted, measured = measure(name, shape, layout)
            figures = f"{predicted / 2**20:5.1f} MiB {measured / 2**20:5.1f} MiB"
            error = predicted / measured - 1
            print(f"{name:6} {shape:8} {layout:38} {figures} {error:+6.0%}", flush=True)


if __name__ == "__main__":
    main()
