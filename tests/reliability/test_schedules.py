"""A short run of the simulation."""

from types import SimpleNamespace

import dataset_client as dc
from dispatcher.scheduling.levels import Levels
from dispatcher.scheduling.tasks import Task, Tenant
from tests.reliability import model
from tests.reliability.simulation import simulate


def test_simulated_schedules_keep_the_guarantees():
    simulate(range(100))


def test_a_walk_waits_for_the_counts_beneath_rows_that_it_passes_over():
    simulate([144])


def test_finished_blocks_that_push_each_other_from_a_store_leave_time_for_the_one_that_is_waited_for():
    simulate([17])


def test_a_lease_from_row_0_outlasts_blocks_that_are_smaller_than_its_first_batch():
    simulate([1601])


def test_a_block_that_hangs_is_raced_although_earlier_races_came_to_nothing():
    simulate([1093])


def test_a_window_that_was_passed_over_has_the_state_of_one_that_was_read():
    simulate([746])


def test_a_reader_waits_for_more_than_its_step_if_that_is_less_than_a_group():
    simulate([1302])


def test_the_state_after_an_inputs_last_row_is_the_same_wherever_blocks_were_cut():
    simulate([7288])


def test_a_mix_is_not_cut_into_single_rows_while_some_of_its_inputs_are_behind(monkeypatch):
    inputs = [dc.range(first, 120, 12).filter(lambda row: True) for first in range(12)]
    drawn = SimpleNamespace(pipeline=dc.mix(inputs, [1] * 12), model=lambda: list(range(120)))
    monkeypatch.setattr(model, "draw", lambda *_: drawn)
    cuts, add = [], Levels._add

    def noted(levels, level, entry):
        if entry.is_top and entry.input_rows:
            cuts.append((entry.input_rows, levels.eager))
        return add(levels, level, entry)

    monkeypatch.setattr(Levels, "_add", noted)
    simulate(range(4))
    ahead = [rows for rows, awaited in cuts if not awaited]
    assert len(ahead) > 20 and ahead.count(1) <= 4  # the last row of an epoch may be on its own


def test_a_level_that_has_not_run_is_taken_to_be_as_quick_as_others_like_it():
    tenant = Tenant()
    first, second, other = (SimpleNamespace(tenant=tenant, level=n, work=(w,)) for n, w in enumerate("aab"))
    Task.note_pace(first, quick=True)
    assert list(map(Task.is_quick.fget, (first, second, other))) == [True, True, False]
    Task.note_pace(second, quick=False)
    assert list(map(Task.is_quick.fget, (first, second, other))) == [True, False, False]
