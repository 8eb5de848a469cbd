import namedmesh as nm


def mlp(batch, embed, hidden, layers=1):
    """A training step, and a placeholder for its argument."""
    batch, embed, hidden = nm.dims(batch=batch, embed=embed, hidden=hidden)

    def step(x):
        for layer in range(layers):
            h = nm.relu(nm.layers.dense(x, hidden, use_bias=False, name=f"layer_{layer}/in"))
            x = nm.layers.dense(h, embed, use_bias=False, name=f"layer_{layer}/out")
        loss = nm.reduce_mean(nm.square(x))
        nm.optimizers.SGD(0.1, momentum=0.9).minimize(loss)
        return loss

    return step, nm.placeholder([batch, embed])


def transformer(batch, length, embed, layers=1):
    model = nm.models.Transformer(512, embed, 8, ff=4 * embed, layers=layers)

    def step(ids):
        loss = nm.reduce_mean(nm.layers.softmax_cross_entropy_with_logits(model(ids), ids, "vocab"))
        nm.optimizers.AdamW(clip_norm=1.0).minimize(loss)
        return loss

    return step, nm.placeholder(nm.dims(batch=batch, length=length), "int32")
