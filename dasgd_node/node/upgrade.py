"""Checkpoints of earlier formats, rewritten as they are read. Nothing else knows of them."""

from typing import Any

from torch import Tensor

from dasgd_node.node.state import TENSOR

Header = dict[str, Any]
Tensors = dict[str, Tensor]


def upgraded(header: Header, tensors: Tensors) -> Header:
    """The header in the current format. `tensors` gains what it names."""
    for step in (_from_1, _from_2, _from_3)[header["format"] - 1 :]:
        header = step(header, tensors)
    return header


def _from_1(header: Header, tensors: Tensors) -> Header:
    """Format 2 added x's running average."""
    tensors["shared/average"] = tensors["shared/x"]
    return header


def _from_2(header: Header, tensors: Tensors) -> Header:
    """Format 3 gave each part of the state a record of its own."""
    ledger, old, own = header["ledger"], header["progress"], header["own"]
    ledger["spec"] = ledger.pop("terms")
    name, finished = own["settings"]["algorithm.name"], ledger["finished"]
    full_batch = ledger["spec"]["batch_size"] is None
    progress = {key: old[key] for key in ("iteration", "settle_from", "settle_until")}
    halt = {"at": old["stopped_at"], "largest": old["largest_gradient"]}
    if full_batch:
        halt |= {"smallest": old["best"], "smallest_at": old["best_at"]}
    else:
        progress |= {"best": old["best"], "best_at": old["best_at"]}
    if old["settle_from"] is not None:
        progress["reason"] = old["reason"]
    if old["stopped_at"] is not None or finished:
        halt["reason"] = old["reason"]
    recovery = {key: old[key] for key in ("ceiling", "anchored_at", "backoffs", "first_losses")}
    return {
        "own": own,
        "ledger": ledger,
        "progress": progress,
        "pace": {"most_steps": old.get("most_unshared")},
        "recovery": recovery | {"anchor": _named("shared/anchor", tensors)},
        "iterate": {
            "x": _named("shared/x", tensors),
            "y1": _named("shared/x" if finished else "shared/y1", tensors),
            "stepsize": old["stepsize"],
            "memory": None if finished else _memory(name, full_batch, old["age"], tensors),
        },
        "halt": halt,
        # `auto` now keeps its direction and not y1, and beginning again makes that.
        "begun": own["tracking"] and name != "auto",
        "troubled": old["troubled"],
        "confirmed": finished,
    }


def _from_3(header: Header, tensors: Tensors) -> Header:
    """Format 4 took the peers out of a run's settings, and so records where each one began."""
    spec = header["ledger"]["spec"]
    sites = list(spec["samples"])
    spec["seats"] = {site: [index, len(sites)] for index, site in enumerate(sites)}
    if "copies" in spec["preprocessing"]:
        spec["preprocessing"]["sites"] = sites
    for key in ("the topology's list of peers", "the topology's weight matrix"):
        header.get("own", {}).get("settings", {}).pop(key, None)
    return header


def _memory(name: str, full_batch: bool, age: int, tensors: Tensors) -> Header | None:
    zero = tensors["shared/x"].new_zeros(tensors["shared/x"].shape)
    moments = {key: _named(f"shared/{key}", tensors) for key in ("momentum", "squares")}

    def added(key: str, tensor: Tensor) -> Header:
        tensors[f"upgraded/{key}"] = tensor
        return {TENSOR: f"upgraded/{key}"}

    match name:
        case "auto" if full_batch:
            return {}
        case "auto":
            momentum, origin = tensors["shared/momentum"], tensors["shared/origin"]
            split = len(momentum) - len(tensors["shared/squares"])
            spans = [
                {"start": 0, "momentum": added("matrices", momentum[:split]), "squares": None},
                moments | {"start": split, "momentum": added("others", momentum[split:])},
            ]
            zero[:split] = origin
            inner = {
                "origin": added("origin", zero) if origin.any() else None,
                "age": age,
                "moments": [span | {"age": age} for span in spans],
            }
            average = _named("shared/average", tensors)
            return {"inner": {"inner": inner}, "average": average, "age": age}
        case "paper":
            # Each tracker was kept as its correction: itself less the last gradient in it.
            g1 = tensors["shared/y1"] - tensors.get("correction/y1", zero)
            y2 = tensors.get("correction/y2", zero)
            return {"y2": added("y2", y2), "g1": added("g1", g1), "g2": added("g2", zero)}
        case "gradient-tracking":
            return {"offset": added("offset", tensors.get("correction/y1", zero))}
        case "adam":
            return moments
        case "dadam":
            return {"moments": moments, "peak": _named("shared/peak", tensors)}
        case "adaptive-sgd":
            return {"theta": tensors["shared/theta"].item()}
    return None


def _named(name: str, tensors: Tensors) -> Header | None:
    return {TENSOR: name} if name in tensors else None
