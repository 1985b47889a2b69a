"""Short runs on tables that a test makes up."""

import json

import numpy as np
import onnxruntime
import pandas as pd

import dasgd_node


def trained(out, sites, model="linear", **settings):
    """The run's summary. `sites` are DataFrames, or pairs of them."""
    dasgd_node.simulate(model, list(sites), out=out, **settings)
    return json.loads((out / "summary.json").read_text())


def coefficients(out):
    return pd.read_csv(out / "n0" / "coefficients.csv").set_index(["equation", "term"])


def exported(out, rows):
    """The outputs of the run's ONNX file for a DataFrame, and its metadata."""
    dasgd_node.export(out, out / "model.onnx")
    session = onnxruntime.InferenceSession(out / "model.onnx")
    feed = {port.name: np.asarray(rows[port.name]) for port in session.get_inputs()}
    return session.run(None, feed), session.get_modelmeta().custom_metadata_map
