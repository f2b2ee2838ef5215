"""A user's `nn.Module` as the body of a network. Its tensors are saved; its code comes from the user's `build`."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from nnopt.model.probing import noise

Build = Callable[[int, int], nn.Module]

# A file keeps the module's outputs for this many inputs. One that is built on loading must give them this closely.
CHECKED, AGREEMENT = 8, 1e-2


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Users' modules draw from PyTorch's global generators. For the block those are seeded, and then put back."""
    with torch.random.fork_rng([device.index] if device.type == "cuda" and torch.cuda.is_available() else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda" and torch.cuda.is_available():
            torch.cuda.default_generators[device.index].manual_seed(seed)
        yield


def check_build(build: Any) -> None:
    if isinstance(build, nn.Module) or not (build is None or callable(build)):
        raise TypeError(f"network must be a function, build(inputs, outputs) -> nn.Module, got {build!r:.80}")


@dataclass(frozen=True)
class Body:
    """It maps inputs (I, n) to (O, n), through a module that takes and gives the batch axis first."""

    module: nn.Module
    outputs: int
    seed: int  # that it was built with
    gain: Tensor  # (I, 1): these two carry inputs over from a later range of parameters
    offset: Tensor
    learning: bool = False

    @staticmethod
    def built(build: Build, inputs: int, outputs: int, seed: int, device: torch.device) -> Body:
        with seeded(seed, device):
            body = Body.of(build(inputs, outputs), inputs, seed, device)
        if body.outputs != outputs:
            raise ValueError(
                f"build({inputs}, {outputs}) must give a module with {outputs} outputs, got {body.outputs}"
            )
        return body

    @staticmethod
    def of(module: Any, inputs: int, seed: int, device: torch.device) -> Body:
        """Calls the module once, which shows its outputs, and gives a lazy one its weights."""
        if not isinstance(module, nn.Module):
            raise TypeError(f"a network must be an nn.Module, got {module!r:.80}")
        gain = torch.ones(inputs, 1, dtype=torch.float32, device=device)
        body = Body(module.to(device), 0, seed, gain, torch.zeros_like(gain))
        return replace(body, outputs=len(body._sample()))

    def __call__(self, signal: Tensor) -> Tensor:
        module = self.module
        if module.training != self.learning:
            module.train(self.learning)
        dtype = next((weight.dtype for weight in module.parameters() if weight.is_floating_point()), torch.float32)
        rows = torch.addcmul(self.offset, signal, self.gain).T.contiguous().to(dtype)
        with torch.set_grad_enabled(self.learning):
            result = module(rows)
        if not isinstance(result, Tensor) or result.ndim != 2 or result.shape[0] != rows.shape[0]:
            got = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise ValueError(f"a network must map (n, inputs) to (n, outputs), but for {tuple(rows.shape)} gave {got}")
        return result.T.float()

    def _sample(self) -> Tensor:
        return self(2 * noise((len(self.gain), CHECKED), 0, self.gain.device).float() - 1)

    @property
    def weights(self) -> list[Tensor]:
        return [weight for weight in self.module.parameters() if weight.requires_grad and weight.numel()]

    def to(self, device: torch.device) -> Body:
        """A copy."""
        module = copy.deepcopy(self.module).to(device)
        return replace(self, module=module, gain=self.gain.to(device), offset=self.offset.to(device))

    def after(self, gain: Tensor, offset: Tensor) -> Body:
        """A copy that first maps its inputs by gain × input + offset."""
        return replace(self.to(gain.device), gain=self.gain * gain, offset=self.gain * offset + self.offset)

    def tensors(self) -> dict[str, Tensor]:
        state = self.module.state_dict()
        for name in (name for name, value in state.items() if not isinstance(value, Tensor)):
            raise TypeError(f"only tensors can be saved without pickle, but the network's {name!r} is none")
        own = {"gain": self.gain, "offset": self.offset, "sample": self._sample()}
        own["seed"] = torch.tensor([self.seed], device="cpu")
        return {f"body.{name}": t for name, t in own.items()} | {f"module.{name}": t for name, t in state.items()}

    @staticmethod
    def load(build: Build, tensors: dict[str, Tensor]) -> Body:
        gain, offset, sample, seed = (tensors[f"body.{name}"] for name in ("gain", "offset", "sample", "seed"))
        body = Body.built(build, len(gain), len(sample), int(seed), gain.device)
        state = {name.removeprefix("module."): t for name, t in tensors.items() if name.startswith("module.")}
        try:
            body.module.load_state_dict(state)
        except RuntimeError as error:
            raise ValueError(f"network= builds another module than the one that was saved. {error}") from None
        body = replace(body, gain=gain, offset=offset)
        if not torch.allclose(body._sample(), sample, 0, AGREEMENT * float(sample.abs().max()), equal_nan=True):
            raise ValueError(
                "network= builds a module with the saved weights that computes something else. Its code has changed, "
                "or it holds tensors that are neither parameters nor buffers"
            )
        return body
