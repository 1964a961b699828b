"""What an executor keeps open between blocks stays bounded, and serves those that come back to it."""

from dataset_core.compute.open_readers import OpenReaders


class Reader:
    row, closed = 0, False

    def close(self):
        self.closed = True


def read(readers, lap, split=0):
    name = (0, 0, lap, split)
    readers.keep(name, reader := readers.take(name, 0) or Reader())
    return reader


def test_epochs_that_are_broken_off_do_not_pile_up():
    readers = OpenReaders(1000)
    opened = [read(readers, lap, split) for lap in range(20) for split in range(5)]
    assert [reader.closed for reader in opened] == [True] * 90 + [False] * 10


def test_jobs_in_different_epochs_keep_their_readers():
    readers = OpenReaders(1000)
    *_, before, after = ([read(readers, lap) for lap in range(5)] for _ in range(3))
    assert before == after
    read(readers, 5)
    assert not any(reader.closed for reader in after)
