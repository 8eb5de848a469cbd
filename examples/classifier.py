"""Tells which of some fixed patterns is in a noisy image. Data and tensor parallel."""

import gin
import runner

import namedmesh as nm

CONFIG = """
train.mesh_shape = "data:2,model:2"
train.layout = "batch:data,hidden:model"
train.steps = 30
"""


@gin.configurable
def classifier(batch=64, pixels=64, hidden=128, classes=10, noise=1.0):
    batch, pixels, hidden, classes = nm.dims(
        batch=batch, pixels=pixels, hidden=hidden, classes=classes
    )
    labels = nm.argmax(nm.random_uniform([batch, classes]), classes)
    patterns = nm.random_normal([classes, pixels], seed=0)
    images = nm.gather(patterns, labels, classes) + nm.random_normal([batch, pixels], stddev=noise)

    h = nm.layers.dense(images, hidden, name="in")
    h = nm.dropout(nm.relu(nm.layers.batch_norm(h, hidden, training=True)), 0.1)
    logits = nm.layers.dense(h, classes, name="out")
    return nm.reduce_mean(nm.layers.softmax_cross_entropy_with_logits(logits, labels, classes))


if __name__ == "__main__":
    runner.main(classifier, CONFIG)
