"""The resumable training loop, and a Muon optimiser for convolutions.

Muon (Keller Jordan) is momentum with each update orthogonalised by Newton-Schulz iterations.
PyTorch's implementation accepts only matrices, and always computes in bfloat16.
"""

import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from training.losses import Objective


def _orthogonalise_update(update: Tensor) -> Tensor:
    matrix = update.reshape(len(update), -1)
    is_tall = matrix.shape[0] > matrix.shape[1]
    matrix = (matrix.T if is_tall else matrix) / (matrix.norm() + 1e-7)
    for _ in range(4):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=3.4445)
    return (matrix.T if is_tall else matrix).reshape(update.shape)


class Muon(torch.optim.Optimizer):
    def __init__(
        self, weights: Iterable[Tensor], lr: float, weight_decay: float, precision: torch.dtype
    ) -> None:
        super().__init__(weights, {"lr": lr, "weight_decay": weight_decay})
        self._precision = precision

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight not in self.state:
                    self.state[weight]["momentum"] = torch.zeros_like(weight)
                momentum = self.state[weight]["momentum"].lerp_(weight.grad, 0.07)
                update = _orthogonalise_update(weight.grad.lerp(momentum, 0.93).to(self._precision))
                # This scale gives an update the size of AdamW's, so both share a learning rate.
                scale = 0.2 * max(len(weight), weight[0].numel()) ** 0.5
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.add_(update, alpha=-group["lr"] * scale)


CHECKPOINT_STEPS = 200


def _build_optimisers(objective: nn.Module, precision: torch.dtype) -> list[torch.optim.Optimizer]:
    layers = [m for m in objective.modules() if isinstance(m, nn.Conv2d | nn.Linear)]
    matrices = [layer.weight for layer in layers[1:]]  # the input layer uses AdamW
    other_params = [
        p for p in objective.parameters() if not any(p is matrix for matrix in matrices)
    ]
    return [
        Muon(matrices, lr=0, weight_decay=0.1, precision=precision),
        torch.optim.AdamW(other_params, lr=0, weight_decay=0.02, fused=True),
    ]


def train_model(objective: Objective, step_count: int, seed: int, checkpoint: Path) -> None:
    """Train on a GPU if available. `objective` is left on the CPU, in evaluation mode."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    # Where the processor lacks it, bfloat16 is many times slower than single precision.
    has_bfloat16 = device == "cuda" or torch.cpu._is_avx512_bf16_supported()
    torch.set_flush_denormal(True)
    objective.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    optimisers = _build_optimisers(objective, torch.bfloat16 if has_bfloat16 else torch.float32)
    components, last_step = [objective, *optimisers], 0
    if checkpoint.exists():
        last_step, states = torch.load(checkpoint, device)
        for component, state in zip(components, states, strict=True):
            component.load_state_dict(state)

    compiled, start_time, losses = torch.compile(objective), time.monotonic(), []
    for step in range(last_step + 1, step_count + 1):
        inputs, learning_rate = objective.prepare_step(seed, step, step_count)
        with torch.autocast(device, torch.bfloat16, enabled=has_bfloat16):
            loss = compiled(*(torch.as_tensor(array, device=device) for array in inputs))
        loss.backward()
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = learning_rate
            optimiser.step()
            optimiser.zero_grad()
        losses.append(loss.item())
        if step % CHECKPOINT_STEPS == 0 or step == step_count:
            temp_path = checkpoint.with_suffix(".part")
            torch.save((step, [component.state_dict() for component in components]), temp_path)
            temp_path.rename(checkpoint)
            minutes = (time.monotonic() - start_time) / 60
            print(
                f"step {step}/{step_count} loss {np.mean(losses):.3f} {minutes:.1f} min", flush=True
            )
            losses.clear()
    objective.cpu().eval()
