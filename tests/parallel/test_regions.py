import random

import torch

from imgx.parallel.regions import DEPTH, STRENGTH, box_weights, buried


def test_a_box_acts_inside_itself_alone_with_y_first():
    expected = torch.zeros(4, 8)
    expected[:2, 6:] = STRENGTH
    torch.testing.assert_close(box_weights([(0, 0.75, 0.5, 1)], 4, 8)[0], expected)


def test_a_box_smaller_than_a_cell_fills_one():
    weights = box_weights([(0.51, 0.51, 0.511, 0.511)], 8, 8)[0]
    assert weights[4, 4] == weights.sum() == STRENGTH


def test_the_smaller_of_two_overlapping_boxes_counts_for_more():
    large, small = box_weights([(0, 0, 1, 1), (0, 0, 0.25, 0.25)], 4, 4)
    assert small[0, 0] > 10 * large[0, 0] > 0


def test_the_work_is_bounded_however_many_boxes_overlap():
    rng = random.Random(0)
    boxes = [(rng.uniform(0, 0.2), rng.uniform(0, 0.2), rng.uniform(0.8, 1), rng.uniform(0.8, 1)) for _ in range(60)]
    weights = box_weights(boxes, 32, 32)
    assert (weights > 0).sum(0).max() == DEPTH
    assert weights.sum(0).max() <= STRENGTH + 1e-6
    assert 40 < sum(buried(boxes)) <= 60 - DEPTH
