"""The step in TensorFlow's DTensor, with flat matmuls. Variants: single, data, model."""

import problem
import tensorflow as tf
from problem import ADAM_EPSILON, BETA1, BETA2, LEARNING_RATE
from tensorflow.experimental import dtensor


def build(p, variant):
    count = 1 if variant == "single" else 2
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(
        cpu, [tf.config.LogicalDeviceConfiguration()] * count
    )
    mesh = dtensor.create_mesh([("x", count)], device_type="CPU")

    def place(array, dims):
        axes = ["x" if dim in problem.SPLIT_DIMS[variant] else dtensor.UNSHARDED for dim in dims]
        whole = dtensor.copy_to_mesh(tf.constant(array), dtensor.Layout.replicated(mesh, len(dims)))
        return dtensor.relayout(whole, dtensor.Layout(axes, mesh))

    weights, dims = p.weights(), p.weight_dims()
    for name in [name for name in dims if "kv" in dims[name]]:
        weights[name] = weights[name].reshape(p.embed, p.embed)
        dims[name] = tuple(dim for dim in dims[name] if dim != "kv")
    w, mean, square = (
        {name: dtensor.DVariable(place(weights[name] * keep, dims[name])) for name in weights}
        for keep in (1, 0, 0)
    )
    steps = dtensor.DVariable(place(0.0, ()))
    ids, targets = (place(array.ravel(), ["batch"]) for array in p.batch_of_tokens())
    visible = tf.range(p.length)[:, None] >= tf.range(p.length)
    bias = place(tf.where(visible, 0.0, -1e30), ["query", "key"])

    def norm(x, name):
        mean_square = tf.reduce_mean(x * x, -1, keepdims=True)
        return x * tf.math.rsqrt(mean_square + problem.NORM_EPSILON) * w[f"{name}/scale"]

    def by_head(x):
        return tf.transpose(tf.reshape(x, [p.batch, p.length, p.heads, p.kv]), [0, 2, 1, 3])

    def loss_fn():
        x = tf.reshape(tf.gather(w["tokens/embedding"] * 1, ids), [p.batch, p.length, p.embed])
        x = tf.reshape(x + w["positions/embedding"], [-1, p.embed])
        for at in (f"layer_{layer}" for layer in range(p.layers)):
            h = norm(x, f"{at}/attention_norm")
            q, k, v = (by_head(h @ w[f"{at}/attention/{name}/kernel"]) for name in "qkv")
            mixed = tf.nn.softmax(tf.matmul(q * p.kv**-0.5, k, transpose_b=True) + bias) @ v
            mixed = tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), [-1, p.embed])
            x += mixed @ w[f"{at}/attention/o/kernel"]
            h = tf.nn.relu(norm(x, f"{at}/mlp_norm") @ w[f"{at}/mlp/in/kernel"])
            x += h @ w[f"{at}/mlp/out/kernel"]
        logits = norm(x, "final_norm") @ w["logits/kernel"]
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(targets, logits))

    @tf.function
    def update():
        with tf.GradientTape() as tape:
            loss = loss_fn()
        gradients = tape.gradient(loss, w)
        count = steps.assign_add(1.0)
        rate, scale = LEARNING_RATE / (1 - BETA1**count), 1 / (1 - BETA2**count)
        for name, gradient in gradients.items():
            gradient = tf.convert_to_tensor(gradient)
            m = BETA1 * mean[name] + (1 - BETA1) * gradient
            s = BETA2 * square[name] + (1 - BETA2) * tf.square(gradient)
            mean[name].assign(m)
            square[name].assign(s)
            w[name].assign_sub(rate * m / (tf.sqrt(s * scale) + ADAM_EPSILON))
        return loss

    return lambda: float(update().numpy())


problem.serve(build)
