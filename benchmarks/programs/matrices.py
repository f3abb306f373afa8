"""Factorisations and solvers."""

import numpy as np


def lu(A):
    n = A.shape[0]
    order = np.arange(n)
    for k in range(n - 1):
        p = k + np.argmax(np.abs(A[k:, k]))
        if p != k:
            A[[k, p]] = A[[p, k]]
            order[k], order[p] = order[p], order[k]
        A[k + 1 :, k] /= A[k, k]
        A[k + 1 :, k + 1 :] -= np.outer(A[k + 1 :, k], A[k, k + 1 :])
    return order


def cholesky(A):
    n = len(A)
    L = np.zeros_like(A)
    for i in range(n):
        for j in range(i + 1):
            s = A[i, j] - np.dot(L[i, :j], L[j, :j])
            if i == j:
                L[i, j] = np.sqrt(s)
            else:
                L[i, j] = s / L[j, j]
    return L


def substitution(LU, b):
    n = len(b)
    y, x = np.zeros(n), np.zeros(n)
    for i in range(n):
        y[i] = b[i] - LU[i, :i] @ y[:i]
    for i in range(n - 1, -1, -1):
        x[i] = (y[i] - LU[i, i + 1 :] @ x[i + 1 :]) / LU[i, i]
    return x


def gram_schmidt(A):
    m, n = A.shape
    Q, R = np.zeros((m, n)), np.zeros((n, n))
    for j in range(n):
        v = A[:, j].copy()
        for i in range(j):
            R[i, j] = Q[:, i] @ v
            v -= R[i, j] * Q[:, i]
        R[j, j] = np.linalg.norm(v)
        Q[:, j] = v / R[j, j]
    return Q, R


def householder(A, b):
    """Reduces a problem of least squares to a triangle, and gives the residual."""
    n = A.shape[1]
    for k in range(n):
        v = A[k:, k].copy()
        v[0] += np.copysign(np.linalg.norm(v), v[0])
        v /= np.linalg.norm(v)
        A[k:, k:] -= 2 * np.outer(v, v @ A[k:, k:])
        b[k:] -= 2 * (v @ b[k:]) * v
    return np.linalg.norm(b[n:])


def _csr_product(data, indices, indptr, x):
    y = np.empty_like(x)
    for i in range(len(x)):
        row = slice(indptr[i], indptr[i + 1])
        y[i] = data[row] @ x[indices[row]]
    return y


def conjugate_gradients(data, indices, indptr, b, tolerance, most):
    x = np.zeros_like(b)
    r, p = b.copy(), b.copy()
    rr = r @ r
    for _ in range(most):
        Ap = _csr_product(data, indices, indptr, p)
        alpha = rr / (p @ Ap)
        x += alpha * p
        r -= alpha * Ap
        rr, before = r @ r, rr
        if np.sqrt(rr) < tolerance:
            break
        p = r + rr / before * p
    return x


def covariance(samples):
    """And the correlations."""
    n, m = samples.shape
    centred = samples - samples.mean(axis=0)
    cov = np.empty((m, m))
    for i in range(m):
        cov[i, i:] = centred[:, i] @ centred[:, i:] / (n - 1)
        cov[i:, i] = cov[i, i:]
    deviation = np.sqrt(np.diag(cov))
    return cov, cov / np.outer(deviation, deviation)
