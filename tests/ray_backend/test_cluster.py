"""What the driver sends to a node that has just joined, with a stand-in for Ray."""

import pickle
from unittest.mock import Mock

from tunekit.driver.backend import Node
from tunekit.planning.shipping import Shipment
from tunekit.ray_backend import cluster, ray_start
from tunekit.ray_backend.node_check import NodeCheck


def test_a_new_node_gets_its_check_in_the_call_and_fetches_nothing_from_a_node_that_may_be_dead(monkeypatch):
    ray = Mock(**{"util.get_node_ip_address.return_value": "127.0.0.1"})
    monkeypatch.setattr(cluster, "ray", ray)
    monkeypatch.setattr(ray_start, "living_nodes", lambda: [Node("ab" * 28, "new", "127.0.0.1", {"CPU": 1})])
    nodes = cluster.Cluster(NodeCheck(None, b"configs", Shipment(), "holder", None), {"CPU": 1})

    with nodes._listener:
        nodes.ask_new_nodes()

    [call] = ray.remote()().options().remote.call_args_list
    ray.put.assert_not_called()
    assert pickle.loads(call.args[1]).configs == b"configs"
