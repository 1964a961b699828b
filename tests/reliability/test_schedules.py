"""A short run of the simulation."""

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
