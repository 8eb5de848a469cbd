"""The jobs in Mesh TensorFlow, through its own layers."""

import importlib
import sys
import types
from pathlib import Path

import jobs
import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf

tf.disable_eager_execution()
# The subpackage's own __init__ would pull in tensorflow_datasets.
package = sys.modules["mesh_tensorflow.transformer"] = types.ModuleType(
    "mesh_tensorflow.transformer"
)
package.__path__ = [str(Path(mtf.__file__).parent / "transformer")]
moe = importlib.import_module("mesh_tensorflow.transformer.moe")


def local_attention(x, *ws):
    heads, _, kv = ws[0].shape
    return mtf.layers.masked_local_attention_1d(x, kv, heads, False, jobs.WINDOW, params=ws)


def convolution(x, kernel):
    """It splits an image only by a dimension of blocks, which `build` has put in."""
    filters, first = mtf.Dimension("filters", kernel.shape[-1]), tf.constant_initializer(kernel)
    if x.shape.ndims == 4:
        return mtf.layers.conv2d(x, filters, filter_initializer=first)
    return mtf.layers.conv2d_with_blocks(
        x, filters, h_blocks_dim=x.shape[1], filter_initializer=first
    )


def gather(table, ids):
    return mtf.gather(table, ids, table.shape.dims[0])


def top_k(x):
    return mtf.top_k(x, x.shape.dims[1], mtf.Dimension("k", jobs.TOP))[0]


def experts(x, weights, layout, mesh_shape):
    settings = types.SimpleNamespace(
        moe_gating="top_2",
        moe_num_experts=len(weights[1]),
        moe_hidden_size=weights[1].shape[2],
        moe_group_size=x.shape.dims[1].size,
        moe_capacity_factor_eval=jobs.CAPACITY_FACTOR * jobs.CHOICES,
        moe_min_expert_capacity=1,
        moe_second_policy_eval="all",
        moe_second_threshold_eval=0,
        moe_use_second_place_loss=0,
        moe_loss_coef=0,
        moe_z_loss=None,
        moe_dropout_rate=0,
        moe_word_embed_mode=None,
        moe_use_experts_attention=False,
    )
    by_shape = {w.shape: w for w in weights}

    def given_weights(getter, *args, **options):
        given = tf.constant_initializer(by_shape[tuple(options["shape"])])
        return getter(*args, **options | {"initializer": given})

    with tf.variable_scope("experts", custom_getter=given_weights):
        dtype = mtf.VariableDType(tf.float32)
        return moe.transformer_moe_layer_v1(
            x, x.shape.dims[-1], settings, False, dtype, layout, mesh_shape
        )[0]


def build(job, split, **sizes):
    tf.reset_default_graph()
    graph, arrays = mtf.Graph(), jobs.arrays(job, **sizes)
    mesh = mtf.Mesh(graph, "mesh")
    if job == "convolution" and split:
        image, names = arrays[0]
        arrays[0] = (
            image.reshape(len(image), 2, -1, *image.shape[2:]),
            ["batch", "blocks", *names[1:]],
        )
        split = ["blocks"]
    mesh_shape, layout = [("x", 2 if split else 1)], [(name, "x") for name in split]

    def resident(number, array, names):
        shape = list(map(mtf.Dimension, names, array.shape))
        if array.dtype.kind == "i":
            return mtf.import_tf_tensor(mesh, array, shape)
        return mtf.get_variable(
            mesh, f"x{number}", shape, initializer=tf.constant_initializer(array)
        )

    if job == "experts":
        y = experts(resident(0, *arrays[0]), [w for w, _ in arrays[1:]], layout, mesh_shape)
    elif job == "convolution":
        y = convolution(resident(0, *arrays[0]), arrays[1][0])
    else:
        y = globals()[job](*(resident(number, *each) for number, each in enumerate(arrays)))
    results = [mtf.reduce_sum(mtf.square(y)) / 2, mtf.constant(mesh, 0.0)]
    if job != "top_k":
        dxs = mtf.gradients(results[:1], [v.outputs[0] for v in graph.trainable_variables])
        results[1] = mtf.add_n([mtf.reduce_sum(mtf.square(dx)) for dx in dxs])
    placement = mtf.placement_mesh_impl.PlacementMeshImpl(
        mesh_shape, layout, [""] * mesh_shape[0][1]
    )
    lowering = mtf.Lowering(graph, {mesh: placement})
    fetches, session = [lowering.export_to_tf_tensor(each) for each in results], tf.Session()
    session.run(tf.global_variables_initializer())
    session.run(lowering.copy_masters_to_slices())
    return lambda: session.run(fetches)


jobs.serve(build)
