"""The three commands, compared with the library."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from support.untuned import UntunedRegressorCV

import knn_fast
from knn_fast._search import Index

PROGRAM = [sys.executable, "-m", "knn_fast"]


def read_csv(path, **options):
    return pd.read_csv(path, engine="pyarrow", **options)


def test_fit_reports_each_column(run_cli, penguins_csv):
    output = run_cli(
        "fit", penguins_csv, "--target", "species", "--ignore", "sex,island", "--categorical", "year", "-o", "m"
    )
    assert "Task: classification of species, from 344 rows" in output
    assert re.search(r"body_mass_g +numbers, 2700 to 6300; 2 missing", output)
    assert re.search(r"year +3 categories", output)
    assert re.search(r"sex +ignored", output)
    assert len(knn_fast.load("m").feature_names_in_) == 5


@pytest.mark.parametrize(
    ("flags", "model_class", "k"),
    [
        (["--target", "year", "-k", 5], knn_fast.KNeighborsClassifier, 5),
        (["--target", "year", "--task", "regression", "-k", "sqrt"], knn_fast.KNeighborsRegressor, "sqrt"),
        (["--target", "body_mass_g", "--drop-missing-target", "-k", "cv"], UntunedRegressorCV, None),
        (
            ["--target", "body_mass_g", "--drop-missing-target", "--task", "classification", "-k", 5],
            knn_fast.KNeighborsClassifier,
            5,
        ),
    ],
)
def test_task_and_k_flags_match_library(run_cli, penguins, penguins_csv, flags, model_class, k):
    run_cli("fit", penguins_csv, "-o", "m", *flags)
    run_cli("predict", "m", penguins_csv, "-o", "out.csv")
    labeled = penguins.dropna(subset=flags[1])
    expected = model_class(k, scale="minmax").fit(labeled.drop(columns=flags[1]), labeled[flags[1]]).predict(penguins)
    assert_array_equal(read_csv("out.csv").prediction, expected)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--target", "sex"], "row 4, column 'sex': the value is missing. Pass --drop-missing-target"),
        (["--target", "kind"], "no column 'kind'. Its columns are 'species', 'island'"),
        (["--target", "species", "--task", "regression"], "'Adelie' is not a finite number"),
        (["--target", "species", "--ignore", "beak"], "no column 'beak'"),
        (["--target", "species", "--scale", "none"], "row 4, column 'bill_length_mm': the value is missing"),
        (["--target", "species", "--metric", "nearest"], "nearest"),
        (["--target", "species", "-k", "345"], "only 344 rows can be neighbors"),
    ],
)
def test_invalid_fit_flags_name_the_cause(run_cli, penguins_csv, flags, message):
    assert message in run_cli("fit", penguins_csv, "-o", "m", *flags, status=1)


@pytest.mark.parametrize("name", ["out.csv", "out.tsv", "out.csv.gz", "out.parquet"])
def test_all_output_columns_come_from_one_search(run_cli, model, model_file, penguins, penguins_csv, name, monkeypatch):
    searches, search = [], Index.search_and_reduce
    with monkeypatch.context() as patch:
        patch.setattr(Index, "search_and_reduce", lambda *args, **kwargs: searches.append(1) or search(*args, **kwargs))
        run_cli("predict", model_file, penguins_csv, "-o", name, "--proba", "--neighbors", "--keep", "Island")
    assert len(searches) == 1
    result = pd.read_parquet(name) if "parquet" in name else read_csv(name, sep="\t" if "tsv" in name else ",")
    assert list(result.columns[:4]) == ["island", "prediction", "proba_Adelie", "proba_Chinstrap"]
    assert_array_equal(result.island, penguins.island)
    assert_array_equal(result.prediction, model.predict(penguins))
    assert_array_equal(result.filter(like="proba"), model.predict_proba(penguins))
    assert_array_equal(result.filter(like="distance"), model.kneighbors(penguins)[0])


def test_unseen_values_are_counted(run_cli, model_file, penguins_csv):
    Path("in.csv").write_text(penguins_csv.read_text().replace("Dream", "Anvers", 7))
    assert "island: 7 values unseen in training" in run_cli("predict", model_file, "in.csv", "-o", "out.csv")


def test_match_case_keeps_classes_distinct(run_cli):
    Path("in.csv").write_text("x,y\n1,a\n2,a\n9,A\n")
    assert "'A' read as 'a'" in run_cli("fit", "in.csv", "--target", "y", "-k", 1, "-o", "m")
    run_cli("fit", "in.csv", "--target", "y", "-k", 1, "-o", "m", "--match-case")
    assert knn_fast.load("m").classes_.tolist() == ["A", "a"]


def test_labels_keep_their_zeros_and_empty_columns_are_ignored(run_cli):
    Path("in.csv").write_text("Unnamed: 0,x,blank,y\n0,1,NA,007\n1,2,,008\n")
    run_cli("fit", "in.csv", "--target", "y", "-k", 1, "-o", "m")
    Path("in.csv").write_text("x\n1,9\n0,5\n")
    run_cli("predict", "m", "in.csv", "-o", "out.csv", "--decimal", ",")
    assert Path("out.csv").read_text() == "prediction\n008\n007\n"


def test_total_row_is_rejected(run_cli):
    Path("in.csv").write_text("y,x\na,1\nb,2\nTotal,3\n")
    assert "row 3: it holds the totals" in run_cli("fit", "in.csv", "--target", "y", "-k", 1, "-o", "m", status=1)
    Path("in.csv").write_text("y,x\na,1\nb,2\nTotal,7\n")
    run_cli("fit", "in.csv", "--target", "y", "-k", 1, "-o", "m")


def test_header_only_file_gives_empty_output(run_cli, model_file, penguins):
    penguins[:0].to_csv("in.csv", index=False)
    assert "Wrote 0 rows" in run_cli("predict", model_file, "in.csv", "-o", "out.csv", "--proba", "--neighbors")
    assert read_csv("out.csv").shape == (0, 14)
    assert "no rows" in run_cli("fit", "in.csv", "--target", "species", "-o", "m", status=1)


def test_long_file_keeps_row_order_and_late_error_keeps_old_output(run_cli):
    knn_fast.KNeighborsRegressor(1).fit(pd.DataFrame({"x": range(1000)}), range(1000)).save("m")
    x = np.random.default_rng(0).integers(0, 1000, 600_000)
    lines = "".join(f"{value},padding so that the file takes several blocks\n" for value in x)
    Path("in.csv").write_text(f"Title\nx,note\n{lines}")
    run_cli("predict", "m", "in.csv", "-o", "out.csv")
    assert_array_equal(read_csv("out.csv").prediction, x)
    before = Path("out.csv").read_bytes()
    for last, message in [
        (b"1O,a", "row 600,001, column 'x': '1O'"),
        (b",a", "row 600,001, column 'x': the value is missing"),
        (b"1,\xe9", "in.csv: the text is not UTF-8"),
    ]:
        Path("in.csv").write_bytes(f"Title\nx,note\n{lines}".encode() + last + b"\n")
        assert message in run_cli("predict", "m", "in.csv", "-o", "out.csv", status=1)
        assert Path("out.csv").read_bytes() == before
    assert sorted(os.listdir()) == ["in.csv", "m", "out.csv"]


@pytest.mark.parametrize(("flags", "expected"), [([], "yes"), (["--no-include-ties"], "no")])
def test_every_tied_row_votes_by_default(run_cli, flags, expected):
    Path("in.csv").write_text("color,y\n" + "red,no\n" * 5 + "red,yes\n" * 200 + "blue,no\n")
    run_cli("fit", "in.csv", "--target", "y", "-k", 5, "-o", "m", *flags)
    run_cli("predict", "m", "in.csv", "-o", "out.csv", "--neighbors")
    result = read_csv("out.csv")
    assert set(result.prediction[:205]) == {expected}
    assert result.filter(like="neighbor").iloc[100].tolist() == list(range(5))


def test_keyboard_interrupt_removes_temporary_file(run_cli, model_file, penguins_csv, monkeypatch):
    def raise_interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    monkeypatch.setattr(Index, "search_and_reduce", raise_interrupt)
    run_cli("predict", model_file, penguins_csv, "-o", "out.csv", status=130)
    assert os.listdir() == []


def test_formulas_are_escaped_unless_raw(run_cli):
    quoted_name = 'a"; b, --'
    notes = ["=1+1", "@sum", "-2+3", "+A1", "-3.5", "+1e5", "-", "plain"]
    table = pd.DataFrame({quoted_name: range(8), "=note": notes, "y": ["=no", "-"] * 4})
    table.to_csv("it's.csv", index=False)
    run_cli("fit", "it's.csv", "--target", "y", "--ignore", "=note", "--missing", "'", "-k", 1, "-o", "m")
    run_cli("predict", "m", "it's.csv", "-o", "o'.csv", "--keep", "=note", "--keep", quoted_name)
    result = read_csv("o'.csv")
    assert list(result.columns) == ["'=note", quoted_name, "prediction"]
    assert result["'=note"].tolist() == [f"'{note}" for note in notes[:4]] + notes[4:]
    assert result.prediction.tolist() == ["'=no", "-"] * 4
    run_cli("predict", "m", "it's.csv", "-o", "raw.csv", "--keep", "=note", "--raw")
    assert read_csv("raw.csv")["=note"].tolist() == notes


def test_predict_accepts_library_models(run_cli):
    rng = np.random.default_rng(0)
    X, y = rng.integers(0, 4, (60, 3)), rng.integers(0, 3, (60, 2))
    pd.DataFrame(X).assign(id=range(60)).to_csv("in.csv", index=False)

    def predict_with(model, *flags, status=0):
        model.save("m")
        output = run_cli("predict", "m", "in.csv", "-o", "out.csv", "--keep", "id", *flags, status=status)
        return output if status else read_csv("out.csv")

    tie_model = knn_fast.KNeighborsClassifier(include_ties=True).fit(X, y)
    result = predict_with(tie_model, "--proba", "--neighbors")
    assert_array_equal(result[["prediction_1", "prediction_2"]], tie_model.predict(X))
    assert_array_equal(result.filter(like="proba_2"), tie_model.predict_proba(X)[1])
    assert_array_equal(result.filter(like="neighbor"), tie_model.kneighbors(X)[1])
    search_model = knn_fast.NearestNeighbors(n_neighbors=2).fit(X)
    assert_array_equal(predict_with(search_model).filter(like="neighbor"), search_model.kneighbors(X)[1])
    radius_model = knn_fast.RadiusNeighborsClassifier(0.5, outlier_label=0).fit(X[:30], y[:30, 0])
    assert_array_equal(predict_with(radius_model).prediction, radius_model.predict(X))
    assert "no fixed number" in predict_with(radius_model, "--neighbors", status=1)
    assert "needs a classifier" in predict_with(search_model, "--proba", status=1)
    assert "does not predict" in predict_with(knn_fast.KDTree(X), status=1)


def test_invalid_paths_name_the_cause(run_cli, model_file, penguins_csv):
    Path("in.csv").write_bytes(penguins_csv.read_bytes())
    assert "no file" in run_cli("predict", model_file, "absent.csv", "-o", "out.csv", status=1)
    assert "no directory" in run_cli("predict", model_file, "in.csv", "-o", "absent/out.csv", status=1)
    assert "also an input" in run_cli("predict", model_file, "in.csv", "-o", "in.csv", status=1)
    assert "not supported" in run_cli("predict", model_file, "in.csv", "-o", "out.xlsx", status=1)
    assert "model" in run_cli("predict", "in.csv", "in.csv", "-o", "out.csv", status=1)


def test_mistaken_output_path_does_not_overwrite(run_cli, model_file, penguins_csv):
    for name in ("new.csv", "other.knn"):
        Path(name).write_text("existing")
    assert "named like a table" in run_cli("fit", penguins_csv, "--target", "species", "-o", "new.csv", status=1)
    assert "named like a model" in run_cli("predict", model_file, penguins_csv, "-o", "other.knn", status=1)
    assert "also an input" in run_cli("predict", model_file, penguins_csv, "-o", model_file, status=1)
    assert "standard output" in run_cli("predict", model_file, penguins_csv, "-o", "-", status=1)
    with pytest.raises(SystemExit):
        run_cli("predict", model_file, penguins_csv, "-o", "results/")
    with open("new.csv", "a") as log:
        command = [*PROGRAM, "predict", model_file, penguins_csv, "-o", Path("new.csv").absolute()]
        assert subprocess.run(command, stdout=log, cwd=penguins_csv.parents[1]).returncode == 1
    assert {path.name: path.read_text() for path in Path().iterdir()} == {
        "new.csv": "existing",
        "other.knn": "existing",
    }


def test_directory_as_output_fails_before_reading(run_cli, penguins_csv):
    output = run_cli("fit", penguins_csv, "--target", "species", "-o", ".", status=1)
    assert output == "knn-fast: error: Cannot write to .: it is a directory or a device, not a file.\n"


def test_closed_stdout_does_not_stop_fit(penguins_csv, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    command = [*PROGRAM, "fit", penguins_csv, "--target", "species", "-o", tmp_path / "m"]
    process = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (process.returncode, process.stderr) == (0, b"")
    assert knn_fast.load(tmp_path / "m").n_samples_fit_ == 344


@pytest.mark.skipif(sys.platform == "win32", reason="needs RLIMIT_FSIZE")
@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_write_error_names_output(model_file, penguins_csv, tmp_path, name):
    script = """if True:
        import resource, sys, knn_fast.cli
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        sys.exit(knn_fast.cli.main())"""
    arguments = ["predict", model_file, penguins_csv, "--neighbors", "-o", tmp_path / name]
    result = subprocess.run([sys.executable, "-B", "-c", script, *arguments], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1, f"knn-fast: error: {tmp_path / name}: File too large.\n")
    assert os.listdir(tmp_path) == []


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGHUP"])
def test_signal_removes_temporary_file(model_file, penguins_csv, tmp_path, signal_name):
    script = f"""if True:
        import signal, sys, knn_fast.cli
        from knn_fast._search import Index
        signal.signal(signal.{signal_name}, signal.SIG_DFL)
        Index.search_and_reduce = lambda *_, **__: signal.raise_signal(signal.{signal_name})
        sys.exit(knn_fast.cli.main())"""
    command = [sys.executable, "-c", script, "predict", model_file, penguins_csv, "-o", tmp_path / "out.csv"]
    assert subprocess.run(command).returncode == 128 + getattr(signal, signal_name)
    assert os.listdir(tmp_path) == []


def test_pandas_is_imported_only_for_its_labels(penguins, penguins_csv, model_file, tmp_path):
    def is_pandas_imported(model):
        script = "import sys, knn_fast.cli; assert knn_fast.cli.main() == 0; print('pandas' in sys.modules)"
        command = [sys.executable, "-c", script, "predict", model, penguins_csv, "-o", tmp_path / "out.csv"]
        return subprocess.check_output(command, text=True).strip() == "True"

    assert not is_pandas_imported(model_file)
    model = knn_fast.KNeighborsClassifierCV([3]).fit(penguins[["island"]], pd.cut(penguins.year, 2).astype(object))
    model.save(tmp_path / "m")
    assert is_pandas_imported(tmp_path / "m")
    assert read_csv(tmp_path / "out.csv").prediction.tolist() == list(map(str, model.predict(penguins)))


def test_one_file_column_cannot_match_two_features(run_cli):
    Path("in.csv").write_text("c,C,y\na,b,1\nb,a,2\n")
    run_cli("fit", "in.csv", "--target", "y", "-k", 1, "-o", "m")
    Path("in.csv").write_text("c\na\n")
    assert "the model has several: 'c', 'C'" in run_cli("predict", "m", "in.csv", "-o", "out.csv", status=1)


def test_null_token_flags_change_missing_counts(run_cli):
    Path("in.csv").write_text("x,country,y\n-999,NA,a\nNA,DE,b\n1,FR,a\n2,FR,a\n")
    fit = ["fit", "in.csv", "--target", "y", "-k", 1, "-o", "m"]
    output = run_cli(*fit, "--missing=-999")
    assert "1 to 2; 2 missing" in output
    assert "'DE', 'FR'; 1 missing" in output
    output = run_cli(*fit, "--literal-na")
    assert "-999 to 2; 1 missing" in output
    assert "'DE', 'FR', 'NA'\n" in output


def test_frequent_token_does_not_make_numbers_categorical(run_cli):
    pd.DataFrame({"lead": ["ND"] * 20 + [0.1, 0.25, 0.3, 1.5, 2], "y": 1}).to_csv("in.csv", index=False)
    fit = ["fit", "in.csv", "--target", "y", "-o", "m"]
    assert "'ND' is not a finite number" in run_cli(*fit, status=1)
    assert "0.1 to 2; 20 missing" in run_cli(*fit, "--missing", "ND")


def test_evaluate_classifier_matches_leave_one_out(run_cli, penguins, penguins_csv):
    output = run_cli("evaluate", penguins_csv, "--target", "species", "-k", "3,9", "--plot", "k.png")
    X, y = penguins.drop(columns="species"), penguins.species
    predictions = {k: knn_fast.KNeighborsClassifier(k).fit(X, y).predict(None) for k in (3, 9)}
    for k, y_pred in predictions.items():
        assert re.search(rf"\n  {k} +{np.mean(y_pred == y):.4f}", output)
    best = max(predictions.values(), key=lambda y_pred: np.mean(y_pred == y))
    for species, counts in pd.crosstab(y, best).iterrows():
        assert re.search(rf"{species} +{' +'.join(map(str, counts))}\n", output)
    assert Path("k.png").read_bytes().startswith(b"\x89PNG")


def test_evaluate_regressor_reports_errors(run_cli, penguins, penguins_csv):
    flags = ["--target", "body_mass_g", "--drop-missing-target", "-k", 4, "--folds", 3]
    labeled = penguins.dropna(subset="body_mass_g")
    y = labeled.pop("body_mass_g")
    error = -UntunedRegressorCV(4, cv=3, scoring="neg_mean_absolute_error").fit(labeled, y).best_score_  # equal folds
    assert re.search(rf"3 folds(.|\n)*mean absolute error +{error:.6g}", run_cli("evaluate", penguins_csv, *flags))
    assert "The most frequent" in run_cli("evaluate", penguins_csv, *flags[:5], "--task", "classification")


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_progress_bar_is_shown_on_terminal(model_file, penguins_csv, tmp_path):
    import termios

    controller, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    command = [*PROGRAM, "predict", model_file, penguins_csv, "-o", tmp_path / "out.csv"]
    subprocess.run(command, stderr=terminal, check=True)
    assert b"row/s" in os.read(controller, 4096)
    os.close(controller)
    os.close(terminal)


def test_missing_extra_names_install_command(run_cli, penguins_csv, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert 'pip install "knn_fast[cli]"' in run_cli("evaluate", penguins_csv, "--target", "species", status=1)
