import threading
import time

import pytest
from torch.distributed import HashStore

from arrowfeed.engine.peers import Peers


def test_a_rank_that_vanishes_ends_the_wait():
    with pytest.raises(TimeoutError, match="1 of 2 ranks have been silent"), Peers(HashStore(), 1, 2, 0.1).together():
        pass


def test_a_rank_that_works_is_waited_for_beyond_the_timeout():
    board, finished = HashStore(), []

    def slow_rank():
        with Peers(board, 0, 2, 1.5).together():
            time.sleep(2)
            finished.append("slow")

    thread = threading.Thread(target=slow_rank)
    thread.start()
    with Peers(board, 1, 2, 1.5).together():
        pass
    assert finished == ["slow"]
    thread.join()
