from pathlib import Path

import pandas as pd
import pytest

from knn_fast import KNeighborsClassifier
from knn_fast.cli import main

PENGUINS_CSV = Path(__file__).parents[2] / "examples" / "penguins.csv"


@pytest.fixture
def run_cli(capsys, tmp_path, monkeypatch):
    """Run a command in an empty directory, check its exit status, and return its stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, status=0):
        actual_status = main(list(map(str, arguments)))
        output = "".join(capsys.readouterr())
        assert actual_status == status, output
        return output

    return run_command


@pytest.fixture
def fit_text(run_cli):
    """Fit a 1-NN model "m" to the given file content, and return the output."""

    def fit_model(content, *flags, target="y", status=0):
        Path("train.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return run_cli("fit", "train.csv", "--target", target, "-k", 1, "-o", "m", *flags, status=status)

    return fit_model


@pytest.fixture
def predict_text(run_cli):
    """Return the predictions of the model "m" for the given file content, or the output if it fails."""

    def predict_rows(content, *flags, status=0):
        Path("in.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        output = run_cli("predict", "m", "in.csv", "-o", "out.csv", *flags, status=status)
        return output if status else pd.read_csv("out.csv", dtype=str, na_filter=False).prediction.tolist()

    return predict_rows


@pytest.fixture(scope="session")
def penguins_csv():
    return PENGUINS_CSV


@pytest.fixture(scope="session")
def penguins():
    return pd.read_csv(PENGUINS_CSV)


@pytest.fixture(scope="session")
def model(penguins):
    """The model that `knn-fast fit` is expected to produce."""
    return KNeighborsClassifier(scale="minmax").fit(penguins.drop(columns="species"), penguins.species)


@pytest.fixture(scope="session")
def model_file(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "penguins.knn"
    model.save(path)
    return path
