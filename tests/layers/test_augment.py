import itertools

import numpy as np
import pytest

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


def changed(function, *shapes):
    """The outputs in training, for many copies of the image's first rows, columns and channels."""
    inputs = [jn.Input(shape) for shape in shapes]
    net = jn.Graph(inputs, function(jn.Augment(flip=True, shift=1, cutout=1), *inputs), seed=0)
    given = [np.array([IMAGE[tuple(map(slice, shape))]] * 40) for shape in shapes]
    return net.forward(given if len(given) > 1 else given[0], training=True)


def test_an_image_and_its_mask_are_changed_alike():
    for image, mask in (
        changed(lambda augment, image, mask: [augment(2 * image) / 2, augment(mask)], (4, 5, 3), (4, 5, 1)),
        changed(lambda augment, both: [augment(both[..., :2]), augment(both[..., :1])], (4, 5, 3)),
    ):
        np.testing.assert_array_equal(image[..., :1], mask)
        assert len(np.unique(mask, axis=0)) > 10


def test_one_image_given_twice_gets_two_views():
    first, second = changed(lambda augment, x: [augment(jn.ops.abs(x)), augment(jn.ops.abs(x))], IMAGE.shape)
    assert (first != second).any(axis=(1, 2, 3)).mean() > 0.8


def test_a_second_flip_does_not_just_undo_the_first():
    flip = jn.Augment(flip=True)
    twice = jn.Sequential([flip, flip], IMAGE.shape, seed=0).forward([IMAGE] * 40, training=True)
    assert len(np.unique(twice, axis=0)) == 2


def test_images_of_two_sizes_cannot_be_moved_alike():
    with pytest.raises(jn.ShapeError, match="cannot move them alike"):
        changed(lambda augment, image, mask: [augment(image), augment(mask)], (4, 5, 3), (2, 3, 1))
