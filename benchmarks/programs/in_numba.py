"""The programs as a practised user of Numba would write them. Only the peer imports this.

Array expressions become loops with no temporaries, buffers change places, and `prange` is wherever it can be.
A program that is missing here runs from its own source, or has an FFT, which Numba lacks.
"""

from types import FunctionType

import numpy as np
from numba import njit, prange

serial = njit(fastmath=True, error_model="numpy", cache=True)
parallel = njit(parallel=True, fastmath=True, error_model="numpy", cache=True)


def without_threads(compiled):
    """Where a parallel loop is short, one thread may be faster. The cache tells the two apart only by name."""
    loops = compiled.py_func
    renamed = FunctionType(loops.__code__, loops.__globals__)
    renamed.__qualname__ = f"{loops.__name__}_without_threads"
    return serial(renamed) if compiled.targetoptions.get("parallel") else compiled


@serial
def _assign(target, values):
    """`target[:] = values` is slower, and takes seconds to compile."""
    flat, given = target.ravel(), values.ravel()
    for i in range(len(flat)):
        flat[i] = given[i]


@parallel
def heat_2d(u, steps):
    a, b = u, u.copy()
    for _ in range(steps):
        for i in prange(1, a.shape[0] - 1):
            for j in range(a.shape[1] - 2):
                b[i, j + 1] = 0.25 * (a[i - 1, j + 1] + a[i + 1, j + 1] + a[i, j] + a[i, j + 2])
        for j in range(a.shape[1]):
            b[0, j] = b[1, j]
        a, b = b, a
    if steps % 2:
        _assign(u, a)


@parallel
def heat_3d(T, source, alpha, steps):
    nx, ny, nz = T.shape
    a, b = T, T.copy()
    for _ in range(steps):
        for i in prange(nx):
            for j in range(ny):
                if 0 < i < nx - 1 and 0 < j < ny - 1:
                    for k in range(nz - 2):
                        around = a[i + 1, j, k + 1] + a[i - 1, j, k + 1] + a[i, j + 1, k + 1] + a[i, j - 1, k + 1]
                        around += a[i, j, k] + a[i, j, k + 2] - 6 * a[i, j, k + 1]
                        b[i, j, k + 1] = a[i, j, k + 1] + alpha * around + source[i, j, k + 1]
                b[i, j, 0], b[i, j, nz - 1] = b[i, j, 1], b[i, j, nz - 2]
        a, b = b, a
    if steps % 2:
        _assign(T, a)
    return T.mean()


@parallel
def wave_2d(velocity, dt, steps):
    nz, nx = velocity.shape
    old, now, record = np.zeros((nz, nx)), np.zeros((nz, nx)), np.zeros((200, nx))
    c2 = (velocity * dt) ** 2
    for n in range(steps):
        for i in prange(1, nz - 1):
            for j in range(nx - 2):
                laplacian = now[i + 1, j + 1] + now[i - 1, j + 1] + now[i, j + 2] + now[i, j] - 4 * now[i, j + 1]
                old[i, j + 1] = 2 * now[i, j + 1] - old[i, j + 1] + c2[i, j + 1] * laplacian
        old[4, nx // 2] += np.exp(-(((n * dt - 3) / 1.5) ** 2))
        old, now = now, old
        for j in range(nx):
            record[n % 200, j] = now[2, j]
    return now, record


@parallel
def fdtd(Ez, Hx, Hy, permittivity, omega, steps):
    nx, ny = Ez.shape
    factor = 0.5 / permittivity
    for n in range(steps):
        for i in prange(nx):
            for j in range(ny - 1):
                Hx[i, j] -= 0.5 * (Ez[i, j + 1] - Ez[i, j])
            if i < nx - 1:
                for j in range(ny):
                    Hy[i, j] += 0.5 * (Ez[i + 1, j] - Ez[i, j])
        for i in prange(1, nx - 1):
            for j in range(ny - 2):
                Ez[i, j + 1] += factor[i, j + 1] * (Hy[i, j + 1] - Hy[i - 1, j + 1] - Hx[i, j + 1] + Hx[i, j])
        Ez[nx // 2, ny // 2] = np.sin(omega * n)


@parallel
def cavity(u, v, p, nu, dt, steps, sweeps):
    n = len(u)
    h = 1 / (n - 1)
    u[-1, :] = 1
    us, vs, rhs, a, b = u.copy(), v.copy(), np.zeros((n, n)), p.copy(), p.copy()
    for _ in range(steps):
        for i in prange(1, n - 1):
            for j in range(n - 2):
                uc, vc = u[i, j + 1], v[i, j + 1]
                east, west, north, south = u[i, j + 2], u[i, j], u[i + 1, j + 1], u[i - 1, j + 1]
                carried = (uc * (east - west) + vc * (north - south)) / (2 * h)
                us[i, j + 1] = uc + dt * (nu * (east + west + north + south - 4 * uc) / h**2 - carried)
                east, west, north, south = v[i, j + 2], v[i, j], v[i + 1, j + 1], v[i - 1, j + 1]
                carried = (uc * (east - west) + vc * (north - south)) / (2 * h)
                vs[i, j + 1] = vc + dt * (nu * (east + west + north + south - 4 * vc) / h**2 - carried)
        for i in prange(1, n - 1):
            for j in range(n - 2):
                rhs[i, j + 1] = (us[i, j + 2] - us[i, j] + vs[i + 1, j + 1] - vs[i - 1, j + 1]) * (h / 2 / dt)
        for _ in range(sweeps):
            for i in prange(1, n - 1):
                for j in range(n - 2):
                    b[i, j + 1] = (a[i, j + 2] + a[i, j] + a[i + 1, j + 1] + a[i - 1, j + 1] - rhs[i, j + 1]) / 4
                b[i, 0], b[i, n - 1] = b[i, 1], b[i, n - 2]
            for j in range(n):
                b[0, j], b[n - 1, j] = b[1, j], 0
            a, b = b, a
        for i in prange(1, n - 1):
            for j in range(n - 2):
                u[i, j + 1] = us[i, j + 1] - dt / (2 * h) * (a[i, j + 2] - a[i, j])
                v[i, j + 1] = vs[i, j + 1] - dt / (2 * h) * (a[i + 1, j + 1] - a[i - 1, j + 1])
    _assign(p, a)


@parallel
def adi(u, r, steps):
    """Columns are solved side by side, in blocks, and rows one at a time."""
    n = len(u) - 2
    c, scale, x = np.zeros(n + 1), np.zeros(n + 1), np.zeros((n + 2, n + 2))
    for i in range(1, n + 1):
        scale[i] = 1 / (1 + 2 * r + r * c[i - 1])
        c[i] = -r * scale[i]
    for _ in range(steps):
        for block in prange((n + 63) // 64):
            low, high = 64 * block, min(n, 64 * block + 64)
            for i in range(1, n + 1):
                row, above, given = x[i, low + 1 : high + 1], x[i - 1, low + 1 :], u[i, low:]
                for j in range(len(row)):
                    row[j] = ((1 - 2 * r) * given[j + 1] + r * (given[j + 2] + given[j] + above[j])) * scale[i]
            for i in range(n - 1, 0, -1):
                row, below = x[i, low + 1 : high + 1], x[i + 1, low + 1 :]
                for j in range(len(row)):
                    row[j] -= c[i] * below[j]
        for i in prange(1, n + 1):
            up, down, last = u[0] if i == 1 else x[i - 1], u[n + 1] if i == n else x[i + 1], 0.0
            for j in range(1, n + 1):
                u[i, j] = last = ((1 - 2 * r) * x[i, j] + r * (up[j] + down[j] + last)) * scale[j]
            for j in range(n - 1, 0, -1):
                u[i, j] = last = u[i, j] - c[j] * last


@serial
def _laplacian_of_row(f, i, out):
    n, m = f.shape
    up, row, down = f[i - 1], f[i], f[(i + 1) % n]
    for j in range(m - 2):
        out[j + 1] = up[j + 1] + down[j + 1] + row[j] + row[j + 2] - 4 * row[j + 1]
    for j in (0, m - 1):
        out[j] = up[j] + down[j] + row[j - 1] + row[(j + 1) % m] - 4 * row[j]


@parallel
def gray_scott(U, V, feed, kill, steps):
    u, v, new_u, new_v = U, V, np.empty_like(U), np.empty_like(V)
    for _ in range(steps):
        for i in prange(len(u)):
            _laplacian_of_row(u, np.int64(i), new_u[i])
            _laplacian_of_row(v, np.int64(i), new_v[i])
            for j in range(u.shape[1]):
                a, b = u[i, j], v[i, j]
                new_u[i, j] = a + 0.16 * new_u[i, j] - a * b * b + feed * (1 - a)
                new_v[i, j] = b + 0.08 * new_v[i, j] + a * b * b - (feed + kill) * b
        u, v, new_u, new_v = new_u, new_v, u, v
    if steps % 2:
        _assign(U, u)
        _assign(V, v)


@parallel
def shock_tube(q, dx, end):
    n, t = q.shape[1], 0.0
    f, flux, speed = np.empty((3, n)), np.empty((3, n - 1)), np.empty(n)
    while t < end:
        fastest = 0.0
        for i in prange(n):
            u = q[1, i] / q[0, i]
            p = 0.4 * (q[2, i] - 0.5 * q[1, i] * u)
            speed[i] = abs(u) + np.sqrt(1.4 * p / q[0, i])
            f[0, i], f[1, i], f[2, i] = q[1, i], q[1, i] * u + p, u * (q[2, i] + p)
            fastest = max(fastest, speed[i])
        dt = min(0.8 * dx / fastest, end - t)
        for k in prange(3):
            for i in range(n - 1):
                flux[k, i] = 0.5 * (f[k, i + 1] + f[k, i] - max(speed[i + 1], speed[i]) * (q[k, i + 1] - q[k, i]))
            for i in range(n - 2):
                q[k, i + 1] -= dt / dx * (flux[k, i + 1] - flux[k, i])
            q[k, 0], q[k, n - 1] = q[k, 1], q[k, n - 2]
        t += dt


@serial
def _dot(x, y):
    total = 0.0
    for i in range(len(x)):
        total += x[i] * y[i]
    return total


@serial
def _subtract(y, factor, x):
    for i in range(len(y)):
        y[i] -= factor * x[i]


@parallel
def lu(A):
    n = len(A)
    order = np.arange(n)
    for k in range(n - 1):
        p = k
        for i in range(k + 1, n):
            if abs(A[i, k]) > abs(A[p, k]):
                p = i
        for j in range(n):
            A[k, j], A[p, j] = A[p, j], A[k, j]
        order[k], order[p] = order[p], order[k]
        for i in prange(k + 1, n):
            A[i, k] /= A[k, k]
            _subtract(A[i, k + 1 :], A[i, k], A[k, k + 1 :])
    return order


@parallel
def cholesky(A):
    L = np.zeros_like(A)
    for j in range(len(A)):
        L[j, j] = np.sqrt(A[j, j] - _dot(L[j, :j], L[j]))
        for i in prange(j + 1, len(A)):
            L[i, j] = (A[i, j] - _dot(L[i, :j], L[j])) / L[j, j]
    return L


@serial
def gram_schmidt(A):
    """On the transpose, so that each vector is contiguous."""
    Q, R = A.T.copy(), np.zeros((A.shape[1], A.shape[1]))
    for j in range(len(Q)):
        for i in range(j):
            R[i, j] = _dot(Q[i], Q[j])
            _subtract(Q[j], R[i, j], Q[i])
        R[j, j] = np.sqrt(_dot(Q[j], Q[j]))
        for k in range(Q.shape[1]):
            Q[j, k] /= R[j, j]
    return Q.T, R


@parallel
def householder(A, b):
    m, n = A.shape
    for k in range(n):
        v, w = A[k:, k].copy(), np.empty(n - k)
        v[0] += np.copysign(np.sqrt(_dot(v, v)), v[0])
        factor = 2 / _dot(v, v)
        w.fill(0)
        for i in range(m - k):
            _subtract(w, -v[i], A[k + i, k:])
        for i in prange(m - k):
            _subtract(A[k + i, k:], factor * v[i], w)
        _subtract(b[k:], factor * _dot(v, b[k:]), v)
    return np.sqrt(_dot(b[n:], b[n:]))


@parallel
def conjugate_gradients(data, indices, indptr, b, tolerance, most):
    x, r, p, Ap = np.zeros_like(b), b.copy(), b.copy(), np.empty_like(b)
    rr = _dot(r, r)
    for _ in range(most):
        curvature = 0.0
        for i in prange(len(b)):
            total = 0.0
            for k in range(indptr[i], indptr[i + 1]):
                total += data[k] * p[indices[k]]
            Ap[i] = total
            curvature += p[i] * total
        alpha, new = rr / curvature, 0.0
        for i in prange(len(b)):
            x[i] += alpha * p[i]
            r[i] -= alpha * Ap[i]
            new += r[i] * r[i]
        if np.sqrt(new) < tolerance:
            break
        beta, rr = new / rr, new
        for i in prange(len(b)):
            p[i] = r[i] + beta * p[i]
    return x


@parallel
def covariance(samples):
    """Each thread takes a long row of the triangle with a short one."""
    n, m = samples.shape
    columns, cov = samples.T.copy(), np.empty((m, m))
    for i in prange(m):
        mean = columns[i].mean()
        for k in range(n):
            columns[i, k] -= mean
    for pair in prange((m + 1) // 2):
        for i in (np.int64(pair), np.int64(m - 1 - pair)):
            for j in range(i, m):
                cov[i, j] = cov[j, i] = _dot(columns[i], columns[j]) / (n - 1)
    deviation = np.sqrt(np.diag(cov))
    return cov, cov / np.outer(deviation, deviation)


@parallel
def biquads(sections, x):
    y = x.copy()
    for channel in prange(len(y)):
        for s in range(len(sections)):
            b0, b1, b2, a1, a2 = sections[s]
            z1 = z2 = 0.0
            for n in range(y.shape[1]):
                sample = y[channel, n]
                y[channel, n] = out = b0 * sample + z1
                z1 = b1 * sample - a1 * out + z2
                z2 = b2 * sample - a2 * out
    return y


@serial
def levinson(r):
    order = len(r) - 1
    a, mirrored, backward = np.zeros(order + 1), np.empty(order), r[::-1].copy()
    a[0], error = 1.0, r[0]
    for k in range(1, order + 1):
        reflection = -_dot(a[:k], backward[order - k :]) / error
        for i in range(k):
            mirrored[i] = a[np.uint64(k - 1 - i)]
        _subtract(a[1 : k + 1], -reflection, mirrored)
        error *= 1 - reflection**2
    return a, error


@serial
def knapsack(weights, values, capacity):
    best, new = np.zeros(capacity + 1), np.zeros(capacity + 1)
    for item in range(len(weights)):
        w, value = weights[item], values[item]
        _assign(new[:w], best)
        without, result = best[w:], new[w:]
        for c in range(len(result)):
            result[c] = max(without[c], best[c] + value)
        best, new = new, best
    return best


@parallel
def floyd_warshall(distance):
    n = len(distance)
    for k in range(n):
        onward = distance[k].copy()
        for i in prange(n):
            to_k = distance[i, k]
            for j in range(n):
                distance[i, j] = min(distance[i, j], to_k + onward[j])


@serial
def viterbi(start, transition, emission, observed):
    T, states = len(observed), len(start)
    back, best = np.zeros((T, states), np.int64), np.empty(states)
    score = start + emission[:, observed[0]]
    for t in range(1, T):
        best[:] = -1e300
        for i in range(states):
            here = score[i]
            for j in range(states):
                if here + transition[i, j] > best[j]:
                    best[j], back[t, j] = here + transition[i, j], i
        for j in range(states):
            score[j] = best[j] + emission[j, observed[t]]
    path = np.zeros(T, np.int64)
    path[-1] = score.argmax()
    for t in range(T - 1, 0, -1):
        path[t - 1] = back[t, path[t]]
    return path, score.max()


@serial
def train_perceptron(X, labels, W1, b1, W2, b2, rate, epochs):
    batch, loss = 64, 0.0
    for _ in range(epochs):
        for start in range(0, len(X), batch):
            x = X[start : start + batch]
            hidden = np.tanh(x @ W1 + b1)
            p, loss = hidden @ W2 + b2, 0.0
            for i in range(batch):
                row = np.exp(p[i] - p[i].max())
                _assign(p[i], row / row.sum())
                loss -= np.log(p[i, labels[start + i]]) / batch
                p[i, labels[start + i]] -= 1
            p *= rate / batch
            back = (p @ W2.T) * (1 - hidden**2)
            W2 -= hidden.T @ p
            b2 -= p.sum(axis=0)
            W1 -= x.T @ back
            b1 -= back.sum(axis=0)
    return loss


@parallel
def lstm(xs, Wx, Wh, bias):
    """Each sequence stays with one thread."""
    steps, batch, _ = xs.shape
    size, one = len(Wh), np.float32(1)
    outputs, c = np.empty((steps, batch, size), xs.dtype), np.zeros((batch, size), xs.dtype)
    for b in prange(batch):
        h, z = np.zeros(size, xs.dtype), np.empty(4 * size, xs.dtype)
        for t in range(steps):
            _assign(z, bias)
            for k in range(len(Wx)):
                _subtract(z, -xs[t, b, k], Wx[k])
            for k in range(size):
                _subtract(z, -h[k], Wh[k])
            for j in range(size):
                c[b, j] = c[b, j] / (one + np.exp(-z[size + j])) + np.tanh(z[3 * size + j]) / (one + np.exp(-z[j]))
                outputs[t, b, j] = h[j] = np.tanh(c[b, j]) / (one + np.exp(-z[2 * size + j]))
    return outputs, c


@parallel
def _layer(x, filters):
    """A convolution, a ReLU and a pooling."""
    n, height, width, channels = x.shape
    k, count = len(filters), filters.shape[3]
    out = np.zeros((n, (height - k + 1) // 2, (width - k + 1) // 2, count), x.dtype)
    for image in prange(n):
        sums = np.empty(count, x.dtype)
        for i in range(2 * out.shape[1]):
            for j in range(2 * out.shape[2]):
                sums[:] = 0
                for a in range(k):
                    for b in range(k):
                        for c in range(channels):
                            value = x[image, i + a, j + b, c]
                            for f in range(count):
                                sums[f] += value * filters[a, b, c, f]
                for f in range(count):
                    out[image, i // 2, j // 2, f] = max(out[image, i // 2, j // 2, f], sums[f])
    return out


@serial
def convolutional(images, first, second, dense):
    return _layer(_layer(images, first), second).reshape(len(images), -1) @ dense


@parallel
def leapfrog(position, velocity, mass, dt, steps):
    """With a row for each coordinate, so that the inner loop has vectors."""
    n, p, a = len(mass), position.T.copy(), np.empty_like(position)
    for step in range(steps + 1):
        for i in prange(n):
            ax = ay = az = 0.0
            for j in range(n):
                dx, dy, dz = p[0, j] - p[0, i], p[1, j] - p[1, i], p[2, j] - p[2, i]
                r2 = dx * dx + dy * dy + dz * dz + 0.01
                weight = mass[j] / (r2 * np.sqrt(r2))
                ax, ay, az = ax + dx * weight, ay + dy * weight, az + dz * weight
            a[i, 0], a[i, 1], a[i, 2] = ax, ay, az
        for i in range(n):
            for k in range(3):
                velocity[i, k] += (dt if 0 < step < steps else 0.5 * dt) * a[i, k]
                if step < steps:
                    position[i, k] = p[k, i] = p[k, i] + dt * velocity[i, k]
    return 0.5 * np.sum(mass.reshape(n, 1) * velocity**2)


@parallel
def pair_distribution(position, box, bins):
    n, pieces = len(position), 16
    counts = np.zeros((pieces, bins))
    for piece in prange(pieces):
        for i in range(piece, n - 1, pieces):
            for j in range(i + 1, n):
                r2 = 0.0
                for k in range(3):
                    d = position[j, k] - position[i, k]
                    r2 += (d - box * np.rint(d / box)) ** 2
                if r2 < box * box / 4:
                    counts[piece, int(np.sqrt(r2) * (2 * bins / box))] += 1
    shells = 4 / 3 * np.pi * np.diff(np.linspace(0, box / 2, bins + 1) ** 3)
    return 2 * counts.sum(axis=0) / (shells * n * n / box**3)


@parallel
def mandelbrot(xs, ys, most):
    counts = np.zeros((len(ys), len(xs)), np.int32)
    for i in prange(len(ys)):
        for j in range(len(xs)):
            c, z, n = complex(xs[j], ys[i]), 0j, 0
            while z.real**2 + z.imag**2 <= 4 and n < most:
                z = z * z + c
                n += 1
            counts[i, j] = n
    return counts


@parallel
def greens_function(energies, slices, hopping, eta):
    width, back = len(hopping), hopping.conj().T.copy()
    density, identity = np.zeros(len(energies)), np.eye(width)
    for e in prange(len(energies)):
        g = np.zeros((width, width), np.complex128)
        for s in range(len(slices)):
            _assign(g, np.linalg.inv((energies[e] + 1j * eta) * identity - slices[s] - back @ g @ hopping))
        density[e] = -np.trace(g).imag / np.pi
    return density
