"""Small neural networks, written with loops."""

import numpy as np


def train_perceptron(X, labels, W1, b1, W2, b2, rate, epochs):
    batch, loss = 64, 0.0
    for _ in range(epochs):
        for start in range(0, len(X), batch):
            x, y = X[start : start + batch], labels[start : start + batch]
            hidden = np.tanh(x @ W1 + b1)
            logits = hidden @ W2 + b2
            p = np.exp(logits - logits.max(axis=1, keepdims=True))
            p /= p.sum(axis=1, keepdims=True)
            loss = -np.log(p[np.arange(batch), y]).mean()
            p[np.arange(batch), y] -= 1
            p /= batch
            back = (p @ W2.T) * (1 - hidden**2)
            W2 -= rate * hidden.T @ p
            b2 -= rate * p.sum(axis=0)
            W1 -= rate * x.T @ back
            b1 -= rate * back.sum(axis=0)
    return loss


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def lstm(xs, Wx, Wh, bias):
    steps, batch, _ = xs.shape
    size = Wh.shape[0]
    h, c = np.zeros((batch, size), xs.dtype), np.zeros((batch, size), xs.dtype)
    outputs = np.empty((steps, batch, size), xs.dtype)
    for t in range(steps):
        i, f, o, g = np.split(xs[t] @ Wx + h @ Wh + bias, 4, axis=1)
        c = _sigmoid(f) * c + _sigmoid(i) * np.tanh(g)
        h = _sigmoid(o) * np.tanh(c)
        outputs[t] = h
    return outputs, c


def _convolve(x, filters):
    n, height, width, _ = x.shape
    k = filters.shape[0]
    out = np.zeros((n, height - k + 1, width - k + 1, filters.shape[3]), x.dtype)
    for i in range(out.shape[1]):
        for j in range(out.shape[2]):
            out[:, i, j] = np.tensordot(x[:, i : i + k, j : j + k], filters, axes=3)
    return out


def _pool(x):
    n, height, width, channels = x.shape
    out = np.empty((n, height // 2, width // 2, channels), x.dtype)
    for i in range(height // 2):
        for j in range(width // 2):
            out[:, i, j] = x[:, 2 * i : 2 * i + 2, 2 * j : 2 * j + 2].max(axis=(1, 2))
    return out


def convolutional(images, first, second, dense):
    x = _pool(np.maximum(_convolve(images, first), 0))
    x = _pool(np.maximum(_convolve(x, second), 0))
    return x.reshape(len(x), -1) @ dense
