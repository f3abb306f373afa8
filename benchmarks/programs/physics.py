"""Particles, and physics with complex numbers."""

import numpy as np


def _accelerations(position, mass):
    d = position[None, :, :] - position[:, None, :]
    r2 = np.sum(d**2, axis=2) + 0.01
    return np.sum(d * (mass / r2**1.5)[:, :, None], axis=1)


def leapfrog(position, velocity, mass, dt, steps):
    """Bodies under gravity. It gives their kinetic energy at the end."""
    a = _accelerations(position, mass)
    for _ in range(steps):
        velocity += 0.5 * dt * a
        position += dt * velocity
        a = _accelerations(position, mass)
        velocity += 0.5 * dt * a
    return 0.5 * np.sum(mass[:, None] * velocity**2)


def pair_distribution(position, box, bins):
    """g(r) in a periodic box."""
    n = len(position)
    counts = np.zeros(bins)
    for i in range(n - 1):
        d = position[i + 1 :] - position[i]
        d -= box * np.round(d / box)
        counts += np.histogram(np.sqrt((d**2).sum(axis=1)), bins=bins, range=(0, box / 2))[0]
    edges = np.linspace(0, box / 2, bins + 1)
    shells = 4 / 3 * np.pi * np.diff(edges**3)
    return 2 * counts / (shells * n * n / box**3)


def mandelbrot(xs, ys, most):
    counts = np.zeros((len(ys), len(xs)), dtype=np.int32)
    for i, y in enumerate(ys):
        for j, x in enumerate(xs):
            c, z, n = complex(x, y), 0j, 0
            while z.real**2 + z.imag**2 <= 4 and n < most:
                z = z * z + c
                n += 1
            counts[i, j] = n
    return counts


def split_step(psi, potential, dx, dt, steps):
    """The nonlinear Schrodinger equation."""
    k = 2 * np.pi * np.fft.fftfreq(len(psi), dx)
    kinetic = np.exp(-0.5j * dt * k**2)
    for _ in range(steps):
        psi = psi * np.exp(-1j * dt * (potential + np.abs(psi) ** 2))
        psi = np.fft.ifft(kinetic * np.fft.fft(psi))
    return psi, np.sum(np.abs(psi) ** 2) * dx


def greens_function(energies, slices, hopping, eta):
    """The density of states at the end of a disordered wire, which is built up slice by slice."""
    width = len(hopping)
    density = np.zeros(len(energies))
    for e, energy in enumerate(energies):
        g = np.zeros((width, width), dtype=complex)
        for H in slices:
            g = np.linalg.inv((energy + 1j * eta) * np.eye(width) - H - hopping.conj().T @ g @ hopping)
        density[e] = -np.trace(g).imag / np.pi
    return density
