"""Trains a small PyTorch network to tell two spirals apart. Its hidden layers are one fused operator of our own."""

import math

import torch

import kernelgen as kg
from kernelgen import te


@kg.torch.custom_op
@kg.jit
def snake_layer(x, weight, bias, frequency):
    """A dense layer, then `y + sin(frequency * y)**2`, with a frequency that each feature learns."""
    y = kg.ops.nn.dense(x, weight, bias)
    return te.compute(y.shape, lambda i, j: y[i, j] + te.sin(frequency[j] * y[i, j]) ** 2)


class Snake(torch.nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.frequency = torch.nn.Parameter(torch.ones(outputs))

    def forward(self, x):
        return snake_layer(x, self.weight, self.bias, self.frequency)


def spirals(count):
    labels, radius = torch.arange(count) % 2, 0.5 + 2.5 * torch.rand(count)
    angle = 3 * radius + math.pi * labels + 0.2 * torch.randn(count)
    return torch.stack([radius * angle.cos(), radius * angle.sin()], 1), labels


def main():
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(2, 32), Snake(32, 32), Snake(32, 32), torch.nn.Linear(32, 2))
    optimizer = torch.optim.Adam(network.parameters(), lr=0.02)
    for step in range(201):
        points, labels = spirals(256)
        scores = network(points)
        loss = torch.nn.functional.cross_entropy(scores, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        # Each batch is new, so this is accuracy on points that the network has not seen.
        accuracy = (scores.argmax(1) == labels).float().mean().item()
        if step % 50 == 0:
            print(f"step {step:3}: loss {loss.item():.3f}, accuracy {accuracy:.0%}")
    assert accuracy > 0.95


if __name__ == "__main__":
    main()
