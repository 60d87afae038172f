"""Freeing a model's replicas or shards once no estimator or lazy result refers to it.

Query tasks take the model's futures as arguments. Unlike a persisted `Delayed`, which stores its future as a node of
the graph, an argument survives the conversion of a result to a data frame, so the frame keeps the model alive.
"""

from distributed import Scheduler, SchedulerPlugin

REPLICA_KEY_PREFIX = "knn_fast_model-"
SHARD_KEY_PREFIX = "knn_fast_shard-"


class CleanupPlugin(SchedulerPlugin):  # type: ignore[misc]
    name = "knn_fast_cleanup"
    idempotent = True

    async def start(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def transition(self, key: object, start: str, finish: str, *args: object, **kwargs: object) -> None:
        scheduler = self._scheduler
        if finish == "forgotten" and _has_prefix(key, REPLICA_KEY_PREFIX):
            scheduler.loop.add_callback(scheduler.unregister_worker_plugin, None, key)
        elif start == "processing" and self._is_query_task(key):
            # A scheduler in the client's process shares the task objects of a data frame with the client. Its log of
            # sent messages would then keep the client's futures alive, and with them the model.
            for stream in scheduler.stream_comms.values():
                stream.recent_message_log.clear()

    def _is_query_task(self, key: object) -> bool:
        task = self._scheduler.tasks.get(key)
        dependencies = () if task is None else task.dependencies
        return any(_has_prefix(dependency.key, REPLICA_KEY_PREFIX, SHARD_KEY_PREFIX) for dependency in dependencies)


def _has_prefix(key: object, *prefixes: str) -> bool:
    return isinstance(key, str) and key.startswith(prefixes)
