"""Names, at every position, the first token of a long sequence, which no processor holds whole.

Local attention exchanges halos, and full attention passes keys round a ring.
"""

import gin
import runner

import namedmesh as nm

CONFIG = """
train.mesh_shape = "ring:4"
train.layout = "length:ring"
train.steps = 40
train.learning_rate = 0.01
"""


@gin.configurable
def long_context(batch=8, length=128, vocab=8, embed=32, heads=2, kv=8, window=16):
    batch, length, vocab, embed, heads, kv = nm.dims(
        batch=batch, length=length, vocab=vocab, embed=embed, heads=heads, kv=kv
    )
    positions = nm.range(length)
    ids = nm.argmax(nm.random_uniform([batch, length, vocab]), vocab)
    # The first token is told from the others by an embedding of its own.
    marked = ids + nm.where(positions == 0, vocab.size, 0)

    x = nm.layers.embedding(marked, nm.Dimension("marked_vocab", 2 * vocab.size), embed)
    x += nm.layers.masked_local_attention_1d(
        nm.layers.rms_norm(x, embed, name="near"), kv, heads, window
    )
    x += nm.layers.self_attention(nm.layers.rms_norm(x, embed, name="far"), heads, kv, positions)[0]
    logits = nm.layers.dense(x, vocab)
    return nm.reduce_mean(
        nm.layers.softmax_cross_entropy_with_logits(logits, ids[{length: 0}], vocab)
    )


if __name__ == "__main__":
    runner.main(long_context, CONFIG)
