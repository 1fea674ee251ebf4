import itertools

import numpy as np

import jitnet as jn
from tests.support import guarded_memory

IMAGE = np.arange(1.0, 61).reshape(4, 5, 3)


def outcomes(**options):
    net = jn.Sequential([jn.Augment(**options)], IMAGE.shape, seed=0)
    np.testing.assert_array_equal(net.predict(IMAGE[None])[0], IMAGE)
    with guarded_memory():
        return {image.tobytes() for image in net.forward([IMAGE] * 600, training=True).astype(float)}


def test_every_flip_and_shift_occurs_and_nothing_else():
    padded = [np.pad(image, [(1, 1), (1, 1), (0, 0)]) for image in (IMAGE, IMAGE[:, ::-1])]
    expected = {
        image[top : top + 4, left : left + 5].tobytes()
        for image, top, left in itertools.product(padded, range(3), range(3))
    }
    assert outcomes(flip=True, shift=1) == expected


def test_a_cutout_is_centred_anywhere():
    rows, columns = np.mgrid[:4, :5]
    kept = [(abs(rows - row) > 1) | (abs(columns - column) > 1) for row, column in np.ndindex(4, 5)]
    assert outcomes(cutout=3) == {(IMAGE * mask[..., None]).tobytes() for mask in kept}


def test_its_gradient():
    net = jn.Sequential([jn.Conv2D(2, 1), jn.Augment(flip=True, shift=2, cutout=2)], IMAGE.shape)
    assert max(jn.check_gradients(net).values()) < 1e-6
