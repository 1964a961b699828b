"""Many random histories of a mix, and some on the service with changing numbers of consumers."""

import pytest

from tests.client import histories


@pytest.mark.parametrize("seed", range(36))
def test_in_one_process(tmp_path, seed):
    histories.check_a_random_history(None, tmp_path, histories.in_this_process, seed)


@pytest.mark.parametrize("seed", range(102, 106))
def test_with_coordinated_consumers(service, tmp_path, seed):
    histories.check_a_random_history(service, tmp_path, histories.on_the_service, seed)
