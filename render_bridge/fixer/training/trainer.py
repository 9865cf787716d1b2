"""One step of training, for either network, alone or as one of several processes."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from render_bridge.fixer.network import Weights
from render_bridge.fixer.small import Small
from render_bridge.fixer.tokenizer import Attention, Residual
from render_bridge.fixer.training import loss
from render_bridge.fixer.training.batches import Batch
from render_bridge.fixer.training.recipe import Recipe
from render_bridge.fixer.transformer import Block
from render_bridge.quality.perceptual import Lpips

MOST_GRADIENT = 1.0  # of the norm, as in nv-tlabs/Fixer


class Trainer:
    """A network in float32 with its optimisers, on the device of `vgg`.

    Args:
        mixed: Whether to compute in bfloat16. The default is to do so for Fixer on a GPU.
    """

    def __init__(self, start: Weights, recipe: Recipe, vgg: Lpips, *, mixed: bool | None = None) -> None:
        self._recipe, self._vgg, small = recipe, vgg, isinstance(start.sizes, Small)
        self._mixed = vgg.device.type == "cuda" and not small if mixed is None else mixed
        self.network = start.network(torch.float32, vgg.device).train().requires_grad_()
        for layer in self.network.modules():
            if isinstance(layer, Residual | Attention | Block):  # their activations are computed again
                layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)  # type: ignore[method-assign]
        self._optimisers = _optimisers(self.network, by_muon=small)
        self._shared = DistributedDataParallel(self.network) if distributed.is_initialized() else None

    def step(self, number: int, parts: Sequence[Batch]) -> Float[Tensor, " terms"]:
        """Learn from this process's parts of a batch. The result is each term's mean over the whole batch."""
        recipe, device, shared = self._recipe, self._vgg.device, self._shared
        gram_weight = recipe.gram_weight_at(number)
        weights = torch.tensor([1.0, recipe.lpips_weight, gram_weight], device=device)
        processes, means = distributed.get_world_size() if shared else 1, torch.zeros_like(weights)
        for part in parts:
            with shared.no_sync() if shared and part is not parts[-1] else contextlib.nullcontext():
                with torch.autocast(device.type, torch.bfloat16, enabled=self._mixed):
                    terms = loss.terms(shared or self.network, self._vgg, part, with_gram=gram_weight > 0)
                share = terms.sum(dim=1) / recipe.batch
                (processes * weights @ share).backward()  # the processes' gradients are averaged
            means += share.detach()
        if shared:
            distributed.all_reduce(means)
        if not nn.utils.clip_grad_norm_(self.network.parameters(), MOST_GRADIENT).isfinite():
            means += torch.nan
        for optimiser in self._optimisers:
            for group in optimiser.param_groups:
                group["lr"] = recipe.learning_rate_at(number)
            optimiser.step()
        self.network.zero_grad()
        return means.cpu()

    def state(self) -> dict[str, Any]:
        """The tensors are not copies."""
        optimisers = [optimiser.state_dict() for optimiser in self._optimisers]
        return {"network": self.network.state_dict(), "optimisers": optimisers}

    def restore(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        for optimiser, own in zip(self._optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(own)


def _optimisers(network: nn.Module, *, by_muon: bool) -> list[torch.optim.Optimizer]:
    """Muon (Jordan et al., 2024) gets further than Adam in the few steps that a CPU can take."""
    matrices = [one for one in network.parameters() if by_muon and one.ndim == 2]
    others = [one for one in network.parameters() if not (by_muon and one.ndim == 2)]
    adam = torch.optim.AdamW(others, fused=True)
    return [adam, torch.optim.Muon(matrices, adjust_lr_fn="match_rms_adamw")] if by_muon else [adam]
