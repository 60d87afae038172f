"""``python -m knn_fast`` is ``knn-fast``."""

import sys

from knn_fast.cli import main

if __name__ == "__main__":
    sys.exit(main())
