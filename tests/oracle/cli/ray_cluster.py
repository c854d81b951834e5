"""A Ray cluster of two nodes on loopback, one with a nominal GPU. It lasts while stdin is open."""

import inspect
import sys

from ray._private.node import Node
from ray.cluster_utils import Cluster

# Even with no dashboard and no usage statistics, that server asks clouds' metadata services.
assert hasattr(Node, "start_api_server")
Node.start_api_server = lambda *args, **options: None

# Older versions of Ray have no tokens to turn off.
has_tokens = "enable_token_auth" in inspect.signature(Cluster).parameters
cluster = Cluster(enable_token_auth=False) if has_tokens else Cluster()
options = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "include_log_monitor": False}
cluster.add_node(**options, include_dashboard=False, no_monitor=True)
cluster.add_node(**options, num_gpus=1)
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
