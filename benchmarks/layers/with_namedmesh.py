"""The jobs in namedmesh."""

import jobs

import namedmesh as nm


def with_variables(layer, **values):
    with nm.intercept_variables(lambda name, _: values[name.partition("/")[2]]):
        return layer()


def local_attention(x, *ws):
    heads, _, kv = ws[0].shape
    return nm.layers.masked_local_attention_1d(x, kv, heads, jobs.WINDOW, params=ws)


def convolution(x, kernel):
    return with_variables(lambda: nm.layers.conv2d(x, kernel.shape[-1]), kernel=kernel)


def gather(table, ids):
    return nm.gather(table, ids, "vocab")


def top_k(x):
    return nm.top_k(x, "vocab", nm.Dimension("k", jobs.TOP))[0]


def experts(x, router, w_in, w_out):
    settings = w_in.shape["experts"], w_in.shape["ff"], jobs.CHOICES, jobs.CAPACITY_FACTOR
    weights = {"router": router, "in": w_in, "out": w_out}
    return with_variables(lambda: nm.layers.mixture_of_experts(x, *settings)[0], **weights)


def build(job, split, **sizes):
    def both_ways(*xs):
        loss = nm.reduce_sum(nm.square(globals()[job](*xs))) / 2
        floats = [x for x in xs if x.dtype.is_floating and job != "top_k"]
        return loss, sum(nm.reduce_sum(nm.square(dx)) for dx in nm.gradients(loss, floats))

    mesh = nm.Mesh("x:2" if split else "", [(name, "x") for name in split])
    inputs = mesh.compile(lambda *xs: xs)(*(nm.tensor(*each) for each in jobs.arrays(job, **sizes)))
    compiled = mesh.compile(both_ways)
    return lambda: compiled(*inputs)


if __name__ == "__main__":
    jobs.serve(build)
