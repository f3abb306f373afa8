"""Partial differential equations on grids."""

import numpy as np


def heat_2d(u, steps):
    for _ in range(steps):
        u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
        u[0] = u[1]


def heat_3d(T, source, alpha, steps):
    """Insulated at the top and the bottom, and held at its first temperature on the sides."""
    for _ in range(steps):
        old = T.copy()
        centre = old[1:-1, 1:-1, 1:-1]
        d2x = old[2:, 1:-1, 1:-1] - 2 * centre + old[:-2, 1:-1, 1:-1]
        d2y = old[1:-1, 2:, 1:-1] - 2 * centre + old[1:-1, :-2, 1:-1]
        d2z = old[1:-1, 1:-1, 2:] - 2 * centre + old[1:-1, 1:-1, :-2]
        T[1:-1, 1:-1, 1:-1] = centre + alpha * (d2x + d2y + d2z) + source[1:-1, 1:-1, 1:-1]
        T[:, :, 0] = T[:, :, 1]
        T[:, :, -1] = T[:, :, -2]
    return T.mean()


def wave_2d(velocity, dt, steps):
    """A point source, and a line of receivers."""
    nz, nx = velocity.shape
    previous, current, new = np.zeros((nz, nx)), np.zeros((nz, nx)), np.zeros((nz, nx))
    record = np.zeros((200, nx))
    c2 = (velocity * dt) ** 2
    for n in range(steps):
        laplacian = (
            current[2:, 1:-1] + current[:-2, 1:-1] + current[1:-1, 2:] + current[1:-1, :-2] - 4 * current[1:-1, 1:-1]
        )
        new[1:-1, 1:-1] = 2 * current[1:-1, 1:-1] - previous[1:-1, 1:-1] + c2[1:-1, 1:-1] * laplacian
        new[4, nx // 2] += np.exp(-(((n * dt - 3) / 1.5) ** 2))
        previous, current, new = current, new, previous
        record[n % 200] = current[2]
    return current, record


def fdtd(Ez, Hx, Hy, permittivity, omega, steps):
    """Maxwell's equations on a Yee grid, inside a metal box."""
    nx, ny = Ez.shape
    for n in range(steps):
        Hx -= 0.5 * (Ez[:, 1:] - Ez[:, :-1])
        Hy += 0.5 * (Ez[1:, :] - Ez[:-1, :])
        curl = Hy[1:, 1:-1] - Hy[:-1, 1:-1] - Hx[1:-1, 1:] + Hx[1:-1, :-1]
        Ez[1:-1, 1:-1] += 0.5 / permittivity[1:-1, 1:-1] * curl
        Ez[nx // 2, ny // 2] = np.sin(omega * n)


def _ddx(f, h):
    return (f[1:-1, 2:] - f[1:-1, :-2]) / (2 * h)


def _ddy(f, h):
    return (f[2:, 1:-1] - f[:-2, 1:-1]) / (2 * h)


def _neighbours(f):
    return f[1:-1, 2:] + f[1:-1, :-2] + f[2:, 1:-1] + f[:-2, 1:-1]


def _solve_pressure(p, rhs, h, sweeps):
    for _ in range(sweeps):
        p[1:-1, 1:-1] = (_neighbours(p) - h**2 * rhs) / 4
        p[:, 0] = p[:, 1]
        p[:, -1] = p[:, -2]
        p[0, :] = p[1, :]
        p[-1, :] = 0


def cavity(u, v, p, nu, dt, steps, sweeps):
    """The flow under a moving lid, by projection."""
    h = 1 / (u.shape[0] - 1)
    u[-1, :] = 1
    for _ in range(steps):
        uc, vc = u[1:-1, 1:-1], v[1:-1, 1:-1]
        du = nu * (_neighbours(u) - 4 * uc) / h**2 - uc * _ddx(u, h) - vc * _ddy(u, h)
        dv = nu * (_neighbours(v) - 4 * vc) / h**2 - uc * _ddx(v, h) - vc * _ddy(v, h)
        uc += dt * du
        vc += dt * dv
        _solve_pressure(p, (_ddx(u, h) + _ddy(v, h)) / dt, h, sweeps)
        uc -= dt * _ddx(p, h)
        vc -= dt * _ddy(p, h)


def _thomas(r, d):
    """Solves for each column of `d`, with 1 + 2r on the diagonal and -r beside it."""
    n = len(d)
    c, x = np.zeros(n), np.empty_like(d)
    c[0] = -r / (1 + 2 * r)
    x[0] = d[0] / (1 + 2 * r)
    for i in range(1, n):
        pivot = 1 + 2 * r + r * c[i - 1]
        c[i] = -r / pivot
        x[i] = (d[i] + r * x[i - 1]) / pivot
    for i in range(n - 2, -1, -1):
        x[i] -= c[i] * x[i + 1]
    return x


def adi(u, r, steps):
    """Diffusion by alternating directions."""
    for _ in range(steps):
        u[1:-1, 1:-1] = _thomas(r, (1 - 2 * r) * u[1:-1, 1:-1] + r * (u[1:-1, 2:] + u[1:-1, :-2]))
        u[1:-1, 1:-1] = _thomas(r, ((1 - 2 * r) * u[1:-1, 1:-1] + r * (u[2:, 1:-1] + u[:-2, 1:-1])).T).T


def gauss_seidel(phi, rho, omega, tolerance, most):
    ny, nx = phi.shape
    sweeps, change = 0, np.inf
    while change > tolerance and sweeps < most:
        change = 0.0
        for i in range(1, ny - 1):
            for j in range(1, nx - 1):
                delta = 0.25 * (phi[i + 1, j] + phi[i - 1, j] + phi[i, j + 1] + phi[i, j - 1] + rho[i, j]) - phi[i, j]
                phi[i, j] += omega * delta
                change = max(change, abs(delta))
        sweeps += 1
    return sweeps, change


def _periodic_laplacian(f):
    return np.roll(f, 1, 0) + np.roll(f, -1, 0) + np.roll(f, 1, 1) + np.roll(f, -1, 1) - 4 * f


def gray_scott(U, V, feed, kill, steps):
    for _ in range(steps):
        reaction = U * V**2
        U += 0.16 * _periodic_laplacian(U) - reaction + feed * (1 - U)
        V += 0.08 * _periodic_laplacian(V) + reaction - (feed + kill) * V


def shock_tube(q, dx, end):
    """Euler's equations with Rusanov's flux. The fastest wave sets each time step."""
    gamma, t = 1.4, 0.0
    while t < end:
        rho, momentum, energy = q
        u = momentum / rho
        p = (gamma - 1) * (energy - 0.5 * rho * u**2)
        speed = np.abs(u) + np.sqrt(gamma * p / rho)
        dt = min(0.8 * dx / speed.max(), end - t)
        f = np.array([momentum, momentum * u + p, u * (energy + p)])
        flux = 0.5 * (f[:, 1:] + f[:, :-1]) - 0.5 * np.maximum(speed[1:], speed[:-1]) * (q[:, 1:] - q[:, :-1])
        q[:, 1:-1] -= dt / dx * np.diff(flux, axis=1)
        q[:, 0], q[:, -1] = q[:, 1], q[:, -2]
        t += dt
