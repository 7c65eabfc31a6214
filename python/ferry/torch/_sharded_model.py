"""What a sharded model does differently: generating, saving and closing."""

from __future__ import annotations

import contextlib
import functools
import os
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from ferry.errors import InvalidValue, PeerRefused
from ferry.exchange import Exchange
from ferry.torch._lockstep import SAVED
from ferry.torch._sharded_experts import IDS, WEIGHTS, ShardedExperts

_HOW_TO_SAVE = "call model.sharding.save_pretrained(folder) on every rank"


class Sharding:
    """`model.sharding`, after `shard_experts` or `load_sharded`."""

    def __init__(self, model: Any, layers: dict[str, ShardedExperts]) -> None:
        self._model = model
        self._layers = layers
        self._lockstep = next(iter(layers.values())).lockstep
        self._lockstep.open()  # first, because it can fail
        self.group = self._lockstep.group
        self._saving = False
        model.sharding = self
        for name, layer in layers.items():
            model.set_submodule(name, layer)
        model.get_submodule(next(iter(layers))).register_state_dict_pre_hook(self._warn_of_a_part)
        for module in model.modules():
            if hasattr(module, "save_pretrained"):
                module.save_pretrained = self._refuse_to_save
                self._lockstep.watch(module)  # the model, and the base model within it
        if hasattr(model, "generate"):
            model.generate = self._serving_after(model.generate)
        # DistributedDataParallel would give every rank the experts of rank 0.
        own = [f"{name}.{entry}" for name in layers for entry in WEIGHTS]
        model._ddp_params_and_buffers_to_ignore = [*getattr(model, "_ddp_params_and_buffers_to_ignore", ()), *own]

    @property
    def local_experts(self) -> list[int]:
        """The ids of this rank's experts, the same in every layer."""
        return list(self._lockstep.layers[0].local_experts)

    @property
    def exchange(self) -> Exchange:
        """The exchange of all layers. The first pass after a move to another device replaces it."""
        return self._lockstep.exchange

    def uneven(self) -> contextlib.AbstractContextManager[None]:
        """A block in which the ranks may make different numbers of forward passes and `generate` calls, or none.

        Collective. Gradients are off in it. At its end, even after an error, a rank serves until all are done.
        """
        return self._lockstep.uneven()

    def save_pretrained(self, folder: str | os.PathLike[str], **options: Any) -> None:
        """Has rank 0 write an ordinary checkpoint with every expert. Collective, and done when it returns.

        Rank 0 needs the host memory of all experts. `options` go to transformers' `save_pretrained`.
        """
        experts = {
            f"{name}.{entry}": self._gather(getattr(layer, entry), layer.num_experts)
            for name, layer in self._layers.items()
            for entry in WEIGHTS
        }
        failed = True
        try:
            if self.group.rank == 0:
                self._write(folder, experts, options)
            failed = False
        finally:
            failures = self._lockstep.roll_call(failed, SAVED)
        if failures:
            raise PeerRefused(f"rank {self.group.rank}, save_pretrained: rank 0 could not write; see its error", [0])

    def close(self) -> None:
        """Frees the exchange, after which the model cannot run. Idempotent, and ranks may close in any order."""
        self._lockstep.close()

    def __getstate__(self) -> NoReturn:
        raise InvalidValue(f"rank {self.group.rank}: a sharded model cannot be pickled or copied; {_HOW_TO_SAVE}")

    def _serving_after(self, generate: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(generate)
        def generate_and_serve(*arguments: Any, **options: Any) -> Any:
            with self.uneven():
                inputs = [*arguments[:1], *(options.get(name) for name in ("inputs", "input_ids", "inputs_embeds"))]
                prompts = next((each for each in inputs if isinstance(each, torch.Tensor)), None)
                if prompts is not None and prompts.shape[:1] == (0,):
                    return self._no_sequences(prompts, options)
                return generate(*arguments, **options)

        return generate_and_serve

    def _no_sequences(self, prompts: torch.Tensor, options: dict[str, Any]) -> Any:
        """The result for an empty batch, which transformers cannot run."""
        from transformers.generation.utils import GenerateDecoderOnlyOutput

        sequences: Any = prompts.new_empty(prompts.shape[:2], dtype=torch.long)
        config = options.get("generation_config") or self._model.generation_config
        as_dict = options.get("return_dict_in_generate", config.return_dict_in_generate)
        return GenerateDecoderOnlyOutput(sequences=sequences) if as_dict else sequences

    def _gather(self, weight: torch.Tensor, num_experts: int) -> torch.Tensor | None:
        """All ranks' `weight`, on rank 0's CPU. One rank sends at a time, which spares rank 0's GPU."""
        rows = weight.detach().flatten(0, 1)
        parts = []
        for sender in range(self.group.size):
            sent = rows if sender == self.group.rank else rows[:0]
            to_rank_0 = torch.zeros(len(sent), 1, dtype=torch.int32, device=rows.device)
            parts.append(self._lockstep.ready().dispatch(sent, to_rank_0, num_experts=1).rows.cpu())
        return torch.cat(parts).view(num_experts, *weight.shape[1:]) if self.group.rank == 0 else None

    def _write(self, folder: str | os.PathLike[str], experts: dict[str, Any], options: dict[str, Any]) -> None:
        # In both cases transformers would return without having written anything.
        if os.path.isfile(folder):
            raise InvalidValue(f"rank 0, save_pretrained: folder is {str(folder)!r}, which is a file; name a folder")
        if dist.is_available() and dist.is_initialized() and dist.get_rank() != 0:
            raise InvalidValue(
                f"rank 0, save_pretrained: this is rank {dist.get_rank()} of torch.distributed, and transformers "
                "writes only on its rank 0; save from the group that starts with that rank"
            )
        self._saving = True
        try:
            state = self._model.state_dict() | experts
        finally:
            self._saving = False
        for name in self._layers:
            del state[f"{name}.{IDS}"]
        type(self._model).save_pretrained(self._model, folder, state_dict=state, **options)

    def _refuse_to_save(self, *_: Any, **__: Any) -> NoReturn:
        """Not made collective, because it is usually called on one rank, which would then wait for ever."""
        raise InvalidValue(f"rank {self.group.rank}, save_pretrained: the model's experts are sharded; {_HOW_TO_SAVE}")

    def _warn_of_a_part(self, *_: Any) -> None:
        if not self._saving and self.group.size > 1:
            warnings.warn(
                f"rank {self.group.rank}: a sharded model's state dict has only this rank's experts; "
                f"save one on every rank, or {_HOW_TO_SAVE}",
                stacklevel=1,
            )
