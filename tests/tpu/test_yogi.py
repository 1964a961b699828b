from dataclasses import replace

import jax
import numpy as np
import optax
import pytest

from dataset_client.tpu import EmbeddingConfig, ProximalYogi, TableConfig, configure_embeddings
from tests.tpu.helpers import mesh_of, set_table, whole

YOGI = ProximalYogi(learning_rate=0.1, beta1=0.9, beta2=0.99, epsilon=0.001, l1=0.05, l2=0.1, initial_v=0.01)
INITIAL = [[1, -2], [0.5, 0.02], [-0.3, 0.8], [0.7, -0.7]]
# Ids, the gradient of each, and by changed row: parameters, v, m and the summed gradient.
# The figures agree with TensorFlow Addons' Yogi, given one variable for each row.
WORKED_EXAMPLE = [
    (
        [0, 1, 0],
        [[0.3, -0.1], [0.05, 0.02], [0.2, -0.3]],
        {
            0: [[0.83713806, -1.75569339], [0.0125, 0.0116], [0.05, -0.04], [0.5, -0.4]],
            1: [[0.40529869, 0], [0.009975, 0.009996], [0.005, 0.002], [0.05, 0.02]],
        },
    ),
    (
        [1, 2],
        [[-0.4, 0.03], [0.6, -0.05]],
        {
            1: [[0.37008031, 0], [0.011575, 0.009987], [-0.0355, 0.0048], [-0.4, 0.03]],
            2: [[-0.28812479, 0.71430482], [0.0136, 0.009975], [0.06, -0.005], [0.6, -0.05]],
        },
    ),
    (
        [0, 2, 2],
        [[-0.2, 0.05], [0.25, 0.1], [-0.25, 0.1]],
        {
            0: [[0.75367972, -1.61374680], [0.0129, 0.011575], [0.025, -0.031], [-0.2, 0.05]],
            2: [[-0.27539737, 0.63457412], [0.0136, 0.010375], [0.054, 0.0155], [0, 0.2]],
        },
    ),
]


def make(optimizer=YOGI, num_devices=4):
    tables = configure_embeddings(EmbeddingConfig([TableConfig("t", 4, 2, optimizer)]), mesh_of(num_devices))
    set_table(tables, "t", INITIAL)
    return tables


def accumulate(tables, ids, gradients):
    """Spreads the ids over a batch of 12, whose other rows are invalid and hold what must be ignored."""
    rows = 3 * np.arange(len(ids))
    batch = {"t": np.full(12, -1), "_valid": np.zeros(12, bool)}
    padded = np.full((12, 2), np.nan)
    batch["t"][rows], batch["_valid"][rows], padded[rows] = ids, True, gradients
    tables.accumulate(batch, {"t": padded})


@pytest.mark.parametrize("num_devices", [1, 3, 4])
def test_worked_example(num_devices):
    tables = make(num_devices=num_devices)
    expected = np.array(whole(tables, "t"))
    for ids, gradients, changed in WORKED_EXAMPLE:
        accumulate(tables, ids, gradients)
        for row, values in changed.items():
            expected[3, row] = values[3]
        np.testing.assert_allclose(whole(tables, "t"), expected, atol=1e-6)
        tables.apply()
        for row, values in changed.items():
            expected[:, row] = [*values[:3], [0, 0]]
        np.testing.assert_allclose(whole(tables, "t"), expected, atol=1e-6)
    final = whole(tables, "t")
    assert final.parameters[1, 1] == 0 and not final.gradient_accumulators.any()
    np.testing.assert_array_equal(final.parameters[3], np.float32(INITIAL[3]))


@pytest.mark.parametrize(
    ("rates", "expected"),
    [
        ([None] * 3, [[0.70973708, -1.53933834], [0.35889412, 0], [-0.26518322, 0.56832652]]),
        (
            [0.1, 0.07424598, 0.06359402],
            [[0.75367972, -1.6137468], [0.37008031, 0], [-0.27539737, 0.63457412]],
        ),
    ],
)
def test_without_bias_correction_the_rate_is_the_callers(rates, expected):
    tables = make(replace(YOGI, bias_correction=False))
    for (ids, gradients, _), rate in zip(WORKED_EXAMPLE, rates, strict=True):
        accumulate(tables, ids, gradients)
        tables.apply(rate)
    np.testing.assert_allclose(whole(tables, "t").parameters, [*expected, INITIAL[3]], atol=1e-6)


def test_a_row_whose_gradients_sum_to_zero_still_moves():
    tables = make()
    accumulate(tables, [3], [[0.25, -0.5]])
    accumulate(tables, [3], [[-0.25, 0.5]])
    tables.apply()
    scale = 0.1 / (0.1 + 0.001)
    shrunk = (0.7 - 0.05 * scale) / (1 + 0.1 * scale)
    np.testing.assert_allclose(whole(tables, "t").parameters, [*INITIAL[:3], [shrunk, -shrunk]], atol=1e-6)


def test_agrees_with_optax_when_all_rows_are_updated_without_penalties():
    yogi = replace(YOGI, l1=0, l2=0)
    tables = make(yogi)
    w = np.float32(INITIAL)
    state = optax.ScaleByAdamState(np.int32(0), np.zeros_like(w), np.full_like(w, yogi.initial_v))

    @jax.jit
    def reference(gradients, state, epsilon):
        return optax.scale_by_yogi(yogi.beta1, yogi.beta2, epsilon).update(gradients, state)

    for step, gradients in enumerate(np.random.default_rng(0).normal(size=(12, 4, 2)).astype(np.float32), 1):
        accumulate(tables, range(4), gradients)
        tables.apply()
        # optax adds epsilon after correcting v.
        updates, state = reference(gradients, state, yogi.epsilon / np.sqrt(1 - yogi.beta2**step))
        w = w - yogi.learning_rate * np.asarray(updates)
    np.testing.assert_allclose(whole(tables, "t")[:3], [w, state.nu, state.mu], atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [{"beta1": 1}, {"beta2": -0.1}, {"epsilon": 0}, {"l1": -1}, {"l2": np.nan}, {"initial_v": -1e-6}],
)
def test_settings_out_of_range(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ProximalYogi(**options)
