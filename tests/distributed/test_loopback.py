"""Three ranks on real sockets, as threads of this process."""

import socket
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf

from tests.jobs import wait_until
from tests.storage.server import free_ports
from tfbert.distributed.launcher import Cluster
from tfbert.distributed.loopback import LoopbackCommunicator
from tfbert.errors import PeerLost, UserError


def on_each(ranks, action):
    with ThreadPoolExecutor(len(ranks)) as pool:
        return [*pool.map(action, ranks)]


def in_a_graph_on_rank_1(rank, function):
    """Not on all, as these ranks share TensorFlow's few threads, and each would keep one waiting."""
    return tf.function(function, autograph=False) if rank.rank == 1 else function


def listening_on(port):
    sockets = psutil.Process().net_connections()
    return [found.laddr.ip for found in sockets if found.status == psutil.CONN_LISTEN and found.laddr.port == port]


@pytest.fixture
def unmet():
    addresses = [("127.0.0.1", port) for port in free_ports(3)]
    ranks = [LoopbackCommunicator(addresses, rank) for rank in range(3)]
    yield ranks
    for peer in (peer for rank in ranks for peer in rank._peers.values()):
        peer.close()


@pytest.fixture
def ranks(unmet):
    on_each(unmet, LoopbackCommunicator.start)
    return unmet


@pytest.mark.parametrize(
    ("addresses", "expected"),
    [
        (["localhost:1", "127.0.0.2:1"], [("localhost", 1), ("127.0.0.2", 1)]),
        (["a:1", "a:2"], [("127.0.0.1", 1), ("127.0.0.1", 2)]),
        (["a:1", "b:1"], None),
        (["localhost:1", "b:1"], None),
    ],
)
def test_the_ranks_of_one_host_meet_on_its_loopback(addresses, expected):
    assert Cluster(addresses, 0).on_loopback() == expected


def test_a_rank_listens_on_the_loopback_until_it_has_met_its_own_job(unmet):
    address = unmet[0]._addresses[0]
    with socket.create_server(address), pytest.raises(UserError, match="cannot listen"):
        unmet[0].start()
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(unmet[0].start)
        wait_until(lambda: listening_on(address[1]))
        found = listening_on(address[1])
        with socket.create_connection(address) as stranger:
            stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
        on_each(unmet[1:], LoopbackCommunicator.start)
        first.result()
    assert (found, listening_on(address[1])) == (["127.0.0.1"], [])
    assert on_each(unmet, lambda rank: rank.gather("x" * rank.rank)) == [["", "x", "xx"]] * 3


@pytest.mark.parametrize("shape", [(), (2,), (1000, 4001)])  # The last is more than sockets hold.
def test_collectives_give_what_numpy_does(ranks, shape):
    values = np.random.default_rng(0).normal(size=(3, *shape)).astype(np.float32)

    def work(rank):
        variable = keras.Variable(np.asarray(values[rank.rank]))
        [mean] = in_a_graph_on_rank_1(rank, rank.average)([tf.constant(values[rank.rank])])
        rank.broadcast_variables([variable])
        return mean, variable.numpy(), rank.total(tf.constant(rank.rank + 1))

    for mean, first, total in on_each(ranks, work):
        np.testing.assert_allclose(mean, (values[0] + values[1] + values[2]) / 3, rtol=2**-23)
        np.testing.assert_array_equal(first, values[0], strict=True)
        assert total == 6


def test_a_rank_that_is_gone_is_lost_to_the_others(ranks):
    def work(rank):
        with pytest.raises(PeerLost, match="lost another rank"), rank.watching():
            in_a_graph_on_rank_1(rank, rank.total)(tf.constant(1))

    for peer in ranks[2]._peers.values():
        peer.close()
    on_each(ranks[:2], work)
