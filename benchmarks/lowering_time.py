"""Times the way from a Python function to a per-processor program, for small and large meshes."""

import gc
import statistics
import time

import namedmesh as nm

ROUNDS = 9
MESHES = [
    ("data:2,model:1", "batch:data,heads:model,ff:model,vocab:model"),
    ("data:1,model:2", "batch:data,heads:model,ff:model,vocab:model"),
    ("data:4,model:8", "batch:data,heads:model,ff:model,vocab:model"),
    ("data:64,model:8", "batch:data,heads:model,ff:model,vocab:model"),
    ("data:2,model:1", "batch:data,embed:data"),
    ("data:512,model:1", "batch:data,embed:data"),
]


def train_step(ids, targets):
    model = nm.models.Transformer(8192, 512, 8, ff=2048, layers=4, positions="learned")
    loss = nm.layers.softmax_cross_entropy_with_logits(model(ids), targets, "vocab")
    nm.optimizers.AdamW().minimize(nm.reduce_mean(loss))


def seconds(shape, layout):
    ids = nm.placeholder(nm.dims(batch=512, length=256), "int32")
    # A full collection takes as long as a lowering, and would fall on one mesh or another.
    gc.collect()
    start = time.perf_counter()
    step = nm.Mesh(shape, layout).compile(train_step)
    step.graph(ids, ids)
    traced = time.perf_counter()
    step.lowering(ids, ids)
    return traced - start, time.perf_counter() - traced


def main():
    rounds = [[seconds(*mesh) for mesh in MESHES] for _ in range(ROUNDS)]
    print(f"{'mesh':18} {'layout':45} {'trace ms':>8} {'lower ms':>8}")
    for (shape, layout), times in zip(MESHES, zip(*rounds, strict=True), strict=True):
        trace, lower = (1e3 * statistics.median(part) for part in zip(*times, strict=True))
        print(f"{shape:18} {layout:45} {trace:8.0f} {lower:8.0f}")


if __name__ == "__main__":
    main()
