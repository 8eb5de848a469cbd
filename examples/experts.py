"""A stack of mixture-of-experts layers learns a different linear map for each cluster of tokens."""

import gin
import runner

import namedmesh as nm

CONFIG = """
train.mesh_shape = "x:4"
train.layout = "batch:x,experts:x"
train.steps = 60
train.learning_rate = 0.01
"""


@gin.configurable
def experts(batch=8, length=32, embed=8, ff=32, count=4, layers=2, balance_weight=0.01):
    batch, length, embed, ff, experts, layers = nm.dims(
        batch=batch, length=length, embed=embed, ff=ff, experts=count, layers=layers
    )
    clusters, source = nm.dims(clusters=count, source=embed.size)
    cluster = nm.argmax(nm.random_uniform([batch, length, clusters]), clusters)
    x = nm.gather(nm.random_normal([clusters, embed], seed=0), cluster, clusters)
    x += nm.random_normal(x.shape, stddev=0.3)
    maps = nm.gather(
        nm.random_normal([clusters, source, embed], stddev=0.35, seed=1), cluster, clusters
    )
    targets = nm.einsum([nm.rename_dimension(x, embed, source), maps], x.shape)

    def layer(x, _):
        y, imbalance = nm.layers.mixture_of_experts(x, experts, ff)
        return x + y, imbalance

    y, imbalances = nm.scan(layer, x, None, layers, stack_variables=True)
    return nm.reduce_mean(nm.square(y - targets)) + balance_weight * nm.reduce_mean(imbalances)


if __name__ == "__main__":
    runner.main(experts, CONFIG)
