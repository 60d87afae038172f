"""Validate mixed distances on real tables that are too large to ship with the tests: python -m bench.mixed_tables"""

from support.table_oracle import assert_libraries_agree_with_oracle

from . import real_data
from .workloads import split_train_test

if __name__ == "__main__":
    for load_table in (real_data.load_adult, real_data.load_diamonds):
        X, _ = load_table()
        case = split_train_test(X)
        for metric in ("euclidean", "manhattan", "gower"):
            assert_libraries_agree_with_oracle(case.X, case.queries[:100], metric, k=20)
            print(f"{load_table.__name__}, {metric}: equal to the oracle")
