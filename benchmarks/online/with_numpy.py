"""RTRL in vectorised NumPy, the rival in `jitnet bench online`. It does the same one matrix product a step."""

import numpy as np
from jitnet.benchmarks.online import with_jitnet as online_jitnet
from jitnet.benchmarks.online.with_jitnet import INPUTS, LEARNING_RATE, UNITS


class Learner:
    """`cell` has a row for each gate of each unit, and columns for the input, the state and the two biases."""

    def __init__(self, is_lstm: bool, weights: dict[str, np.ndarray]) -> None:
        *own, read_out, bias = weights.values()
        cell, parts = np.column_stack(own), 1 + is_lstm
        self.is_lstm, self.steps, self.units = is_lstm, 0, np.arange(UNITS)
        self.flat = np.concatenate([cell.ravel(), read_out.ravel(), bias])
        self.cell = self.flat[: cell.size].reshape(cell.shape)
        self.read_out = self.flat[cell.size : -1]
        self.gradient, self.mean, self.square = np.zeros((3, self.flat.size), np.float32)
        self.given = np.r_[np.zeros(INPUTS + UNITS), 1, 1].astype(np.float32)
        self.c = np.zeros(UNITS, np.float32)
        self.s, self.next_s = np.zeros((2, parts * UNITS, cell.size), np.float32)

    def step(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        self.given[:INPUTS] = x
        h = self._step_lstm() if self.is_lstm else self._step_rnn()
        self.s, self.next_s, self.given[INPUTS:-2] = self.next_s, self.s, h
        prediction = self.read_out @ h + self.flat[-1:]
        error = 2 * (prediction - y)
        np.dot(error * self.read_out, self.s[:UNITS], out=self.gradient[: self.cell.size])
        self.gradient[self.cell.size : -1], self.gradient[-1:] = error * h, error
        self.steps += 1
        self.mean += 0.1 * (self.gradient - self.mean)
        self.square += 0.001 * (self.gradient * self.gradient - self.square)
        root = (1 - 0.999**self.steps) ** 0.5
        self.flat -= LEARNING_RATE * root / (1 - 0.9**self.steps) * self.mean / (np.sqrt(self.square) + 1e-8 * root)
        return prediction

    def _step_rnn(self) -> np.ndarray:
        h = np.tanh(self.cell @ self.given)
        slope = (1 - h * h)[:, None]
        np.dot(slope * self.cell[:, INPUTS:-2], self.s, out=self.next_s)
        self.next_s.reshape(UNITS, UNITS, -1)[self.units, self.units] += slope * self.given
        return h

    def _step_lstm(self) -> np.ndarray:
        sums = (self.cell @ self.given).reshape(4, UNITS)
        write, forget, _, read = 1 / (1 + np.exp(-sums))
        candidate = np.tanh(sums[2])
        c = forget * self.c + write * candidate
        squashed = np.tanh(c)
        # By each gate's sum: the new cell's slopes, and the output's other than through the cell
        slopes = np.zeros((2, 4, UNITS), np.float32)
        slopes[0, 3] = squashed * read * (1 - read)
        slopes[1, :3] = candidate * write * (1 - write), self.c * forget * (1 - forget), write * (1 - candidate**2)
        by_state = np.einsum("pgj,gjk->pjk", slopes, self.cell[:, INPUTS:-2].reshape(4, UNITS, UNITS))
        np.dot(by_state.reshape(-1, UNITS), self.s[:UNITS], out=self.next_s)
        own = slopes.transpose(2, 0, 1)[..., None] * self.given
        self.next_s.reshape(2, UNITS, 4, UNITS, -1)[:, self.units, :, self.units] += own
        self.s[UNITS:] *= forget[:, None]
        self.next_s[UNITS:] += self.s[UNITS:]
        self.next_s[:UNITS] += np.multiply(self.next_s[UNITS:], (read * (1 - squashed**2))[:, None], out=self.s[UNITS:])
        self.c = c
        return read * squashed


class Engine(online_jitnet.Engine):
    def make_learner(self, cell: str, weights: dict[str, np.ndarray]) -> Learner:
        return Learner(cell == "lstm", weights)
