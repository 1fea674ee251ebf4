"""Random bits as a hash of a position, so that any thread can make any of them, and the backward pass again."""

from typing import Any

import numpy as np

from jitnet.core.compile import helper


@helper
def stream_key(state: int, stream: int, sample: int) -> Any:
    """32 bits that differ for each step, layer and sample (SplitMix64's mixing steps)."""
    bits = np.uint64(state) * np.uint64(0x9E3779B97F4A7C15) + (np.uint64(stream) << np.uint64(40)) + np.uint64(sample)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.uint32(bits >> np.uint64(32))


@helper
def random_bits(key: Any, position: int) -> Any:
    """32 uniform bits (MurmurHash3's mixing steps). Each cast lets the compiler stay in 32-bit lanes."""
    bits = np.uint32(np.uint32(position) * np.uint32(0x9E3779B9) + key)
    bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(16))) * np.uint32(0x85EBCA6B))
    bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(13))) * np.uint32(0xC2B2AE35))
    return np.uint32(bits ^ (bits >> np.uint32(16)))


@helper
def draw(key: Any, position: int, choices: int) -> Any:
    """A whole number below `choices`."""
    return np.int64(random_bits(key, position)) * choices >> 32


@helper
def uniform_at(key: Any, position: int) -> Any:
    """In [0, 1), with the 24 bits that float32 holds."""
    return np.float32(np.int32(random_bits(key, position) >> np.uint32(8))) * np.float32(2.0**-24)
