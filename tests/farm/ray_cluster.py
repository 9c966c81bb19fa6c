"""A script that runs a two-node Ray cluster on loopback, and obeys lines on its stdin.

Each argument is the JSON of the variables that one node has.
"""

import json
import os
import sys

from ray._private.node import Node
from ray.cluster_utils import Cluster

QUICK_TO_NOTICE = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 4,
}

# Even with the dashboard off, its process would start, and look up names that are not loopback's.
Node.start_api_server = lambda *_arguments, **_options: None
cluster = Cluster()
try:
    for variables in sys.argv[1:]:
        os.environ.update(json.loads(variables))
        first = {"_system_config": QUICK_TO_NOTICE}
        options = {"num_cpus": 1, "object_store_memory": 100 << 20, "include_dashboard": False}
        node = cluster.add_node(**options, **({} if cluster.head_node else first))
    print("address", cluster.address, flush=True)
    for _line in sys.stdin:
        cluster.remove_node(node, allow_graceful=False)
finally:
    cluster.shutdown()
