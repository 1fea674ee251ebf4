"""Texts as TF-IDF features of their word and character n-grams. Characters serve scripts without spaces, and typos."""

import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jitnet.engine.linker import call_once
from jitnet.kernels.text import LONGEST_NGRAM, Sparse, hash_ngrams

# These two belong to the file format. Character n-grams are many, so they come only from a text's beginning.
_MOST_CHARACTERS, _CHARACTER_REACH = 50_000, 1000
_TEXTS_AT_ONCE = 1024
Texts = Sequence[str] | np.ndarray


def expected_ngrams(texts: Texts) -> np.ndarray:
    """Roughly how many each text has."""
    lengths = np.fromiter(map(len, texts), np.int64, len(texts)).clip(max=_MOST_CHARACTERS)
    return 3 * lengths.clip(max=_CHARACTER_REACH) + lengths // 4 + 1


def _counted(texts: Texts) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """For some texts at a time, and each n-gram in each: the text's index, the n-gram's hash and its count there."""
    for first in range(0, len(texts), _TEXTS_AT_ONCE):
        part = texts[first : first + _TEXTS_AT_ONCE]
        folded = (unicodedata.normalize("NFKC", text[:_MOST_CHARACTERS]).casefold().split() for text in part)
        spaced = [f" {' '.join(words)} " if words else "" for words in folded]
        points = np.frombuffer("".join(spaced).encode("utf-32-le", "surrogatepass"), np.int32).astype(np.int64)
        distinct, inverse = np.unique(points, return_inverse=True)
        # Marks count as letters, since many scripts write their vowels with them.
        is_letter = np.array([unicodedata.category(chr(point))[0] in "LMN" for point in distinct], np.int64)[inverse]
        starts = np.cumsum([0, *map(len, spaced)])
        keys = np.full(len(points) + LONGEST_NGRAM * int(np.diff(starts).clip(max=_CHARACTER_REACH).sum()), -1)
        call_once(hash_ngrams, points, is_letter, starts, _CHARACTER_REACH, keys)
        keys, counts = np.unique(keys[keys >= 0], return_counts=True)
        yield first + (keys >> 32), keys.astype(np.uint32), counts


class Vocabulary(NamedTuple):
    hashes: np.ndarray  # sorted
    idf: np.ndarray

    @classmethod
    def of(cls, texts: Texts, most: int) -> "Vocabulary":
        """The commonest n-grams, of those that are in two texts or more."""
        hashes, uses = np.unique(np.concatenate([each for _, each, _ in _counted(texts)]), return_counts=True)
        kept = np.sort(np.argsort(-uses, kind="stable")[: min(most, np.count_nonzero(uses > 1))])
        return cls(hashes[kept], (np.log((1 + len(texts)) / (1 + uses[kept])) + 1).astype(np.float32))

    def features(self, texts: Texts, dense: np.ndarray) -> Sparse:
        """Each text's row of `dense`, followed by its n-grams. Words and characters each have a squared length of ½."""
        lengths, columns, values, width = np.full(len(texts), dense.shape[1]), [], [], dense.shape[1]
        for first, (rows, hashes, counts) in zip(range(0, len(texts), _TEXTS_AT_ONCE), _counted(texts), strict=True):
            places = np.searchsorted(self.hashes, hashes)
            is_known = np.r_[self.hashes, 0][places] == np.where(places < len(self.hashes), hashes, 1)
            rows, places, is_word = rows[is_known] - first, places[is_known], hashes[is_known] & 1
            sizes, kinds = (1 + np.log(counts[is_known])) * self.idf[places], 2 * rows + is_word
            sizes /= np.sqrt(2 * np.bincount(kinds, sizes**2))[kinds]
            own = dense[first : first + _TEXTS_AT_ONCE]
            lengths[first : first + len(own)] += np.bincount(rows, minlength=len(own))
            before = np.searchsorted(rows, np.arange(len(own))).repeat(width)
            columns.append(np.insert(places + width, before, np.tile(np.arange(width), len(own))).astype(np.int32))
            values.append(np.insert(sizes, before, own.reshape(-1)).astype(np.float32))
        return Sparse(np.r_[0, np.cumsum(lengths)], np.concatenate(columns), np.concatenate(values))
