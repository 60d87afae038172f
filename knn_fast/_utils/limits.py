"""The limit on the number of training rows. It is checked before anything is allocated for each row."""

MAX_ROWS = 2_000_000_000  # storage positions are 32-bit


def validate_row_count(row_count: int, input_name: str) -> None:
    if row_count > MAX_ROWS:
        raise ValueError(
            f"{input_name} has {row_count:,} rows, which exceeds the limit of {MAX_ROWS:,} rows. "
            "Shard the rows with knn_fast.dask."
        )
