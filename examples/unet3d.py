"""A 3-D U-Net finds a ball in a noisy volume. The layout alone splits the volume."""

import gin
import runner

import namedmesh as nm

CONFIG = """
train.mesh_shape = "x:2,y:2"
train.layout = "depth:x,height:y"
train.steps = 30
train.learning_rate = 0.01
"""


def block(x, width, name):
    with nm.scope(name):
        x = nm.layers.conv3d(x, nm.Dimension("channels", width))
        return nm.relu(nm.layers.group_norm(x, "channels", 2))


def unet(x, width, levels):
    x = block(x, width, "down")
    if not levels:
        return x
    with nm.scope("inner"):
        coarse = unet(nm.layers.max_pool(x, (2, 2, 2)), 2 * width, levels - 1)
    fine = nm.layers.conv3d_transpose(coarse, x.shape["channels"], 2, strides=2)
    return block(nm.concat([x, fine], "channels"), width, "up")


@gin.configurable
def unet3d(batch=2, size=12, width=4, levels=1):
    batch, *space = nm.dims(batch=batch, depth=size, height=size, width=size)
    offsets = [
        nm.range(dim, "float32") / size - nm.random_uniform([batch], 0.3, 0.7) for dim in space
    ]
    labels = nm.transpose(nm.cast(sum(map(nm.square, offsets)) < 0.12, "int32"), [batch, *space])
    volume = nm.random_normal(labels.shape + nm.dims(channels=1), stddev=0.5) + nm.cast(
        labels, "float32"
    )

    logits = nm.layers.dense(unet(volume, width, levels), nm.Dimension("classes", 2))
    return nm.reduce_mean(nm.layers.softmax_cross_entropy_with_logits(logits, labels, "classes"))


if __name__ == "__main__":
    runner.main(unet3d, CONFIG)
