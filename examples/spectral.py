"""Recovers a viscosity by differentiating through a spectral solver of 2-D Navier-Stokes flow."""

import math

import gin
import runner

import namedmesh as nm

CONFIG = """
train.mesh_shape = "x:2"
train.layout = "rows:x"
train.steps = 40
train.learning_rate = 0.1
"""


def wavenumbers(dim):
    index = nm.range(dim, "float32")
    return nm.where(index < dim.size / 2, index, index - dim.size)


def simulate(spectrum, viscosity, time, dt):
    """Advances the vorticity's spectrum: advection in space, diffusion exactly."""
    grid = spectrum.shape
    ky, kx = map(wavenumbers, grid)
    k2 = kx * kx + ky * ky
    d_dx, d_dy = nm.complex(0.0, kx), nm.complex(0.0, ky)

    def field(spectrum):
        return nm.real(nm.ifft(spectrum, grid))

    def step(w, _):
        stream = w / nm.complex(nm.maximum(k2, 1), 0)
        advection = field(stream * d_dy) * field(w * d_dx) - field(stream * d_dx) * field(w * d_dy)
        return (w - dt * nm.fft(advection, grid)) * nm.complex(
            nm.exp(-viscosity * k2 * dt), 0
        ), None

    return field(nm.scan(step, spectrum, None, time)[0])


@gin.configurable
def spectral(size=16, time=8, dt=0.05, true_viscosity=0.1, first_guess=0.01):
    time, *grid = nm.dims(time=time, rows=size, columns=size)
    start = nm.fft(nm.random_normal(grid), grid)
    observed = simulate(start, true_viscosity, time, dt)

    viscosity = nm.exp(nm.get_variable("log_viscosity", [], math.log(first_guess)))
    return nm.reduce_mean(nm.square(simulate(start, viscosity, time, dt) - observed))


if __name__ == "__main__":
    runner.main(spectral, CONFIG)
