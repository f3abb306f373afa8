"""Recurrences and dynamic programming."""

import numpy as np


def biquads(sections, x):
    """A cascade of recursive filters, on each channel."""
    y = x.copy()
    for channel in y:
        for b0, b1, b2, a1, a2 in sections:
            z1 = z2 = 0.0
            for n in range(len(channel)):
                sample = channel[n]
                channel[n] = b0 * sample + z1
                z1 = b1 * sample - a1 * channel[n] + z2
                z2 = b2 * sample - a2 * channel[n]
    return y


def levinson(r):
    """The linear predictor for an autocorrelation, and its error."""
    order = len(r) - 1
    a = np.zeros(order + 1)
    a[0], error = 1.0, r[0]
    for k in range(1, order + 1):
        reflection = -np.dot(a[:k], r[k:0:-1]) / error
        a[1 : k + 1] += reflection * a[:k][::-1]
        error *= 1 - reflection**2
    return a, error


def alignment(a, b, match, mismatch, gap):
    """Needleman and Wunsch's table of scores."""
    n, m = len(a), len(b)
    F = np.zeros((n + 1, m + 1), dtype=np.int32)
    F[:, 0] = gap * np.arange(n + 1)
    F[0, :] = gap * np.arange(m + 1)
    for i in range(1, n + 1):
        for j in range(1, m + 1):
            score = match if a[i - 1] == b[j - 1] else mismatch
            F[i, j] = max(F[i - 1, j - 1] + score, F[i - 1, j] + gap, F[i, j - 1] + gap)
    return F


def knapsack(weights, values, capacity):
    best = np.zeros(capacity + 1)
    for w, value in zip(weights, values, strict=True):
        best[w:] = np.maximum(best[w:], best[:-w] + value)
    return best


def floyd_warshall(distance):
    for k in range(len(distance)):
        np.minimum(distance, distance[:, k, None] + distance[None, k, :], out=distance)


def viterbi(start, transition, emission, observed):
    """The likeliest states, from logarithms of probabilities."""
    T, states = len(observed), len(start)
    back = np.zeros((T, states), dtype=int)
    score = start + emission[:, observed[0]]
    for t in range(1, T):
        candidates = score[:, None] + transition
        back[t] = candidates.argmax(axis=0)
        score = candidates.max(axis=0) + emission[:, observed[t]]
    path = np.zeros(T, dtype=int)
    path[-1] = score.argmax()
    for t in range(T - 1, 0, -1):
        path[t - 1] = back[t, path[t]]
    return path, score.max()
