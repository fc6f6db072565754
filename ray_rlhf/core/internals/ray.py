"""Ray's private APIs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray._private import ray_constants, state
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]


@contextmanager
def loopback_only() -> Iterator[None]:
    """Make a Ray that starts in the block bind to loopback and use the current token.

    Ray reads both from the environment only once, perhaps before we set them.
    """
    clusters, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    reload_auth_token()
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = clusters
        reload_auth_token()


def reload_auth_token() -> None:
    AuthenticationTokenLoader.instance().reset_cache()


def free_resources() -> dict[str, dict[str, float]]:
    """What is not in use on each node, by node id."""
    return state.available_resources_per_node()


def autoscaler_node_groups() -> list[tuple[str, dict[str, float], int]]:
    """Each group's name, the resources of one node, and its most nodes (negative: no limit)."""
    config = state.state.get_cluster_config()
    groups = config.node_group_configs if config else ()
    return [(group.name, dict(group.resources), group.max_count) for group in groups]


def is_restarting(actor: Any) -> bool:
    return state.actors(actor._actor_id.hex()).get("State") == "RESTARTING"


def ping(actor: Any, through_restarts: bool = False) -> ray.ObjectRef:
    """A call that returns once the actor is running."""
    return actor.__ray_ready__.options(max_task_retries=-1 if through_restarts else 0).remote()


def lean_trainer() -> Any:
    """Ray Train's `DataParallelTrainer`, without two helper processes that delay every start.

    One is for Ray Data. The other asks the autoscaler for nodes, which `wait_for_room` has done.
    """
    from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    class NoAutoscaling(FixedScalingPolicy):
        def _send_resource_request(self) -> None: ...

        def _maybe_send_resource_request(self) -> None: ...

        def _cancel_resource_request(self) -> None: ...

    class Trainer(DataParallelTrainer):
        def _create_default_callbacks(self) -> list[Any]:
            callbacks = super()._create_default_callbacks()
            return [
                callback for callback in callbacks if type(callback).__name__ != "DatasetsCallback"
            ]

        def _initialize_and_run_controller(self, **options: Any) -> Any:
            options["scaling_policy"] = NoAutoscaling(self.scaling_config)
            return super()._initialize_and_run_controller(**options)

    return Trainer
