"""A predictor as one safetensors file: tensors, and a JSON description. It holds no code."""

import hashlib
import json
import os
from pathlib import Path
from typing import NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from nnopt.files import replacing
from nnopt.prediction.fingerprint import Fingerprint
from nnopt.prediction.networks import Domain, Networks
from nnopt.prediction.report import Report
from nnopt.problem.evaluator import Evaluator, Traits
from nnopt.problem.limits import Limits

FORMAT_VERSION = 1
SETTINGS = ("activations", "heads", "shortlist", "retreats", "several_optima", "precision")


class Saved(NamedTuple):
    networks: Networks
    traits: Traits
    fingerprint: Fingerprint
    method: str
    report: Report


def write(path: str | os.PathLike[str], saved: Saved) -> None:
    networks, traits, fingerprint = saved.networks, saved.traits, saved.fingerprint
    optional = {
        "waves": networks.waves,
        "plane": networks.plane,
        "stored": networks.stored,
        "slopes": traits.slopes,
    }
    tensors = {name: tensor for name, tensor in optional.items() if tensor is not None}
    tensors |= {"low": networks.domain.low, "high": networks.domain.high, "typical": traits.limits.typical}
    tensors |= {f"fingerprint.{name}": getattr(fingerprint, name) for name in Fingerprint._fields[1:]}
    for number, layers in enumerate(networks.stacks):
        tensors |= {f"network{number}.layer{index}": torch.cat(layer, 1) for index, layer in enumerate(layers)}
    tensors = {name: tensor.cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    description = {
        "problem": fingerprint.declaration,
        "outputs": traits.limits.outputs,
        "spread": traits.limits.spread,
        "traits": {name: getattr(traits, name) for name in ("order", "footprint", "separable")},
        "networks": len(networks.stacks),
        "settings": {name: getattr(networks, name) for name in SETTINGS},
        "method": saved.method,
        "report": saved.report.to_dict(),
    }
    text = json.dumps(description)
    metadata = {"format_version": str(FORMAT_VERSION), "nnopt": text, "sha256": _digest(text, tensors)}
    with replacing(path) as temporary:
        temporary.write_bytes(safetensors.torch.save(tensors, metadata))


def read(path: str | os.PathLike[str], evaluator: Evaluator) -> Saved:
    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no predictor file at {path}")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            tensors = {name: file.get_tensor(name).clone() for name in names}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a predictor file, or is cut short or damaged") from error
    if "nnopt" not in metadata:
        raise ValueError(f"{path} is a safetensors file, but not an nnopt predictor")
    if metadata.get("format_version") != str(FORMAT_VERSION):
        version = metadata.get("format_version")
        raise ValueError(
            f"{path} has format version {version}, newer than this nnopt's {FORMAT_VERSION}; upgrade nnopt"
        )
    if metadata.get("sha256") != _digest(metadata["nnopt"], tensors):
        raise ValueError(f"{path} is damaged: its contents do not match its checksum")
    about, tensors = (
        json.loads(metadata["nnopt"]),
        {name: t.to(evaluator.device) for name, t in tensors.items()},
    )
    settings = {name: about["settings"][name] for name in SETTINGS}
    settings["activations"] = tuple(settings["activations"])
    stacks = [
        [tensors[f"network{number}.layer{index}"] for index in range(len(settings["activations"]) + 1)]
        for number in range(about["networks"])
    ]
    networks = Networks(
        domain=Domain.between(tensors["low"], tensors["high"]),
        stacks=[[(layer[:, :-1].contiguous(), layer[:, -1:].contiguous()) for layer in stack] for stack in stacks],
        waves=tensors.get("waves"),
        plane=tensors.get("plane"),
        stored=tensors.get("stored"),
        **settings,
    )
    fingerprint = Fingerprint(about["problem"], *(tensors[f"fingerprint.{name}"] for name in Fingerprint._fields[1:]))
    fingerprint.check_declaration(evaluator, str(path))
    limits = Limits(
        evaluator.problem, {name: tuple(shape) for name, shape in about["outputs"].items()}, evaluator.device
    )
    limits.calibrate(tensors["typical"], about["spread"])
    traits = Traits(limits, slopes=tensors.get("slopes"), **about["traits"])
    traits.guarded = fingerprint.check_values(evaluator, limits, str(path))
    return Saved(networks, traits, fingerprint, about["method"], Report.from_dict(about["report"]))


def _digest(text: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(text.encode())
    for name in sorted(tensors):
        digest.update(name.encode() + tensors[name].numpy().tobytes())
    return digest.hexdigest()
