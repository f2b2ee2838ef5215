"""A predictor as one safetensors file: tensors, and a JSON description. It holds no code."""

import hashlib
import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from nnopt.files import replacing
from nnopt.model.interface import Facts
from nnopt.prediction.center_boundary.method import CenterAndBoundary
from nnopt.prediction.fingerprint import Fingerprint
from nnopt.prediction.modules import Body, Build
from nnopt.prediction.multi_head.heads import Heads
from nnopt.prediction.networks import Network
from nnopt.prediction.proposer import Plain, Proposer
from nnopt.prediction.report import Report
from nnopt.problem.definition import Problem
from nnopt.problem.limits import Limits

FORMAT_VERSION = 2


class Saved(NamedTuple):
    proposer: Proposer
    facts: Facts
    fingerprint: Fingerprint
    method: str
    report: Report

    def on_host(self, problem: Problem) -> Saved:
        device, old = torch.device("cpu"), self.facts
        limits = Limits(problem, old.limits.outputs, device).calibrated(old.limits.typical.cpu(), old.limits.spread)
        facts = replace(old, limits=limits, slopes=None if old.slopes is None else old.slopes.cpu())
        return self._replace(proposer=self.proposer.to(device), facts=facts)


def write(path: str | os.PathLike[str], saved: Saved) -> None:
    domain, facts, fingerprint = saved.proposer.domain, saved.facts, saved.fingerprint
    settings, tensors = saved.proposer.state()
    tensors |= {"low": domain.low, "high": domain.high, "typical": facts.limits.typical}
    tensors |= {} if facts.slopes is None else {"slopes": facts.slopes}
    tensors |= {f"fingerprint.{name}": getattr(fingerprint, name) for name in Fingerprint._fields[1:]}
    tensors = {name: tensor.cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    description = {
        "problem": fingerprint.declaration,
        "outputs": facts.limits.outputs,
        "spread": facts.limits.spread,
        "traits": {"order": facts.derivatives, "footprint": facts.footprint, "separable": facts.separable},
        "texture": {"smooth": facts.smooth, "rough": facts.rough},
        "settings": settings,
        "method": saved.method,
        "report": saved.report.to_dict(),
    }
    text = json.dumps(description)
    metadata = {"format_version": str(FORMAT_VERSION), "nnopt": text, "sha256": _digest(text, tensors)}
    with replacing(path) as temporary:
        temporary.write_bytes(safetensors.torch.save(tensors, metadata))


def read(path: str | os.PathLike[str], problem: Problem, device: torch.device, build: Build | None) -> Saved:
    about, tensors = _opened(path)
    tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
    fingerprint = Fingerprint(about["problem"], *(tensors[f"fingerprint.{name}"] for name in Fingerprint._fields[1:]))
    fingerprint.check_declaration(problem, str(path))
    outputs, traits = {name: tuple(shape) for name, shape in about["outputs"].items()}, about["traits"]
    limits = Limits(problem, outputs, device).calibrated(tensors["typical"], about["spread"])
    facts = Facts(limits, traits["order"], traits["footprint"], traits["separable"], tensors.get("slopes"))
    facts = fingerprint.check_values(problem, device, replace(facts, **about.get("texture", {})), str(path))
    if "body.sample" in tensors and build is None:
        raise ValueError(
            f"{path} was trained by {about['method']} with a network of your own, whose code is not in the file. "
            "Give network=, the function that builds it"
        )
    if "body.sample" not in tensors and build is not None:
        raise ValueError(f"{path} has a built-in network, so network= has no use")
    proposer = _proposer(about["settings"], tensors, None if build is None else Body.load(build, tensors))
    return Saved(proposer, facts, fingerprint, about["method"], Report.from_dict(about["report"]))


def _proposer(settings: dict[str, Any], tensors: dict[str, Tensor], body: Body | None) -> Proposer:
    def network(number: int) -> Network:
        return Network.load(tensors, number, settings["activations"], body)

    if settings["kind"] == "center_boundary":
        return CenterAndBoundary([network(number) for number in range(settings["heads"])], tensors["stored"])
    if settings["kind"] == "heads":
        return Heads.load(network(0), settings, tensors)
    return Plain(network(0), settings["heads"])


def _opened(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The description and the tensors, in the present format."""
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
    if (version := metadata.get("format_version")) not in ("1", str(FORMAT_VERSION)):
        raise ValueError(
            f"{path} has format version {version}, newer than this nnopt's {FORMAT_VERSION}; upgrade nnopt"
        )
    if metadata.get("sha256") != _digest(metadata["nnopt"], tensors):
        raise ValueError(f"{path} is damaged: its contents do not match its checksum")
    about = json.loads(metadata["nnopt"])
    if version == "1":  # which had two kinds, of which only one stores optima
        about["settings"]["kind"] = "center_boundary" if "stored" in tensors else "heads"
    return about, tensors


def _digest(text: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(text.encode())
    for name in sorted(tensors):
        # As bytes, since NumPy lacks some of the types that a user's module may have.
        content = tensors[name].reshape(-1).view(torch.uint8).numpy().tobytes() if tensors[name].numel() else b""
        digest.update(name.encode() + content)
    return digest.hexdigest()
