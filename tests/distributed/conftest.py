import dask
import pytest


@pytest.fixture
def small_shards():
    """Make each partition a separate shard."""
    with dask.config.set({"array.chunk-size": "1B"}):
        yield
