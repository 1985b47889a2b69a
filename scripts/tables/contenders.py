"""Ways to predict a table's test rows from its training rows. None is tuned."""

import json
import tempfile
from pathlib import Path
from typing import Any

from pandas import DataFrame
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler

import dasgd_node
from scripts.tables.catalogue import Table

SITES = ("north", "south", "east")
# The most that scikit-learn's boosting takes in one column.
MAX_CATEGORIES = 255

# The predictions, and facts about the run.
Outcome = tuple[Any, dict[str, Any]]


def federated(model: str, privacy: Any, table: Table, train: DataFrame, test: DataFrame) -> Outcome:
    """Three sites with a CSV file each. The saved model predicts rows that no site has held."""
    ended: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{site}.csv") for site in SITES]
        for index, file in enumerate(files):
            train[index :: len(SITES)].to_csv(file, index=False)
        test.drop(columns=table.target).to_csv(new := Path(folder, "new.csv"), index=False)
        out = Path(folder, "run")
        dasgd_node.simulate(
            model, files, target=table.target, privacy=privacy, out=out, on_finish=ended.update
        )
        card = json.loads(next(out.glob("*/model.json")).read_bytes())
        if card["regression"] != table.regression:
            raise dasgd_node.InputError(f"'{table.target}' was taken for the other kind of task")
        kinds = {column["name"]: column["kind"] for column in card["inputs"]["columns"]}
        facts = {"iterations": ended["iterations"], "read_otherwise": _read_otherwise(kinds, train)}
        facts["read_otherwise"].pop(table.target)
        return dasgd_node.predict(out, new), facts


def _read_otherwise(kinds: dict[str, str], rows: DataFrame) -> dict[str, str]:
    """The columns that the run did not read as pandas does."""
    numbers = rows.select_dtypes("number")
    return {
        name: kinds.get(name, "left out")
        for name in rows
        if kinds.get(name) != ("number" if name in numbers else "category")
    }


def boosting(table: Table, train: DataFrame, test: DataFrame) -> Outcome:
    words = train.drop(columns=table.target).select_dtypes(exclude="number").columns.tolist()
    codes = OrdinalEncoder(
        handle_unknown="use_encoded_value", unknown_value=-1, max_categories=MAX_CATEGORIES
    )
    kind = HistGradientBoostingRegressor if table.regression else HistGradientBoostingClassifier
    model = make_pipeline(
        make_column_transformer((codes, words), remainder="passthrough"),
        kind(categorical_features=list(range(len(words))) or None, random_state=0),
    )
    return _pooled(model, table, train, test)


def linear(table: Table, train: DataFrame, test: DataFrame) -> Outcome:
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    words = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    model = make_pipeline(
        make_column_transformer(
            (numbers, make_column_selector(dtype_include="number")), remainder=words
        ),
        Ridge() if table.regression else LogisticRegression(max_iter=1000),
    )
    return _pooled(model, table, train, test)


def _pooled(model: Any, table: Table, train: DataFrame, test: DataFrame) -> Outcome:
    model.fit(train.drop(columns=table.target), train[table.target])
    return model.predict(test.drop(columns=table.target)), {}
