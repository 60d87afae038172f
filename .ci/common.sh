# Shared by the scripts here. They use the .venv that the README's test command makes, unless VENV names another.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
PATH="${VENV:-$PWD/.venv}/bin:$PATH"

# For scripts that pick each instruction set and run tests/differential.py themselves.
NOT_REPEATED="not other_instruction_sets and not differential_cases and not random_updates"

# Go to a copy of the working tree in build/NAME, so that a special build never replaces the checkout's own.
enter_copy() {
    mkdir -p "build/$1"
    (cd "build/$1" && rm -rf knn_fast src tests)
    git ls-files -z --cached --others --exclude-standard | tar -c --null --ignore-failed-read -T - | tar -xC "build/$1"
    cd "build/$1"
}

# The instruction sets that the given Python command can run.
list_variants() {
    "$@" -c 'from knn_fast._kernels import AVAILABLE_VARIANTS; print(*AVAILABLE_VARIANTS)'
}
