"""What a sharded model does differently: generating, saving and closing."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from ferry._transfer import gather_from_ranks
from ferry.errors import InvalidValue, PeerRefused
from ferry.exchange import Exchange
from ferry.group import Group
from ferry.torch._architectures import shape_of
from ferry.torch._expert_module import ExpertMesh
from ferry.torch._expert_state import collect_expert_keys
from ferry.torch._lockstep import Lockstep
from ferry.torch._sharded_experts import ShardedExperts

_HOW_TO_SAVE = "call model.sharding.save_pretrained(folder) on every rank"


class Sharding:
    """The type of `model.sharding`, which `shard_experts` and `load_sharded` create.

    Attributes:
        group: The `ferry.Group` of the ranks that share the experts.
    """

    def __init__(
        self,
        model: Any,
        counts: dict[str, int],
        weights: dict[str, dict[str, torch.Tensor]],
        group: Group,
        mesh: ExpertMesh | None,
        **options: Any,
    ) -> None:
        """`counts` and `weights` have the number of experts and this rank's part, by the name of each module."""
        name, count = next(iter(counts.items()))
        first = model.get_submodule(name)
        self._lockstep = Lockstep(group, shape_of(first, count), **options)
        # First, because it can fail.
        self._lockstep.open(first.down_proj.device if mesh is None else mesh.ep.device_type)
        self._model, self.group, self._mesh = model, group, mesh
        self._layers = {
            name: ShardedExperts.convert(model, name, count, weights[name], self._lockstep, mesh)
            for name, count in counts.items()
        }
        self._first = self._layers[name]
        model.sharding = self
        for module in model.modules():
            if hasattr(module, "save_pretrained"):
                module.save_pretrained = functools.partial(self._save_adapter, module)
                self._lockstep.watch(module)  # the model, and the base model within it
        if hasattr(model, "generate"):
            model.generate = self._serving_after(model.generate)

    @property
    def local_experts(self) -> list[int]:
        """The ids of this rank's experts, the same in every layer."""
        return list(self._first.own)

    @property
    def experts(self) -> list[torch.nn.Module]:
        """The modules that hold this rank's experts, for `fully_shard`."""
        return list(self._layers.values())

    @property
    def exchange(self) -> Exchange:
        """The one `Exchange` that serves all layers, so its `expert_load` is their sum.

        If all ranks move the model to another device, the next pass creates a new exchange there.
        """
        return self._lockstep.exchange

    def uneven(self) -> contextlib.AbstractContextManager[None]:
        """Returns a block in which ranks may make different numbers of forward passes and `generate` calls, or none.

        All ranks must enter it. Gradients are off inside, and each call returns as soon as its own rank is done. At the
        end of the block, a rank keeps running its experts for the others until all have finished. A rank that pauses
        inside the block holds up the others.

        Failures are handled in the same way in this block and in any `generate`:

        - If a rank raises outside its experts, it serves the others until they are done, and raises then. They finish
          as usual.
        - If a rank raises in its experts, as when it is out of memory, the others get `PeerRefused`. The model can be
          used again after the block.
        - If a rank gets Ctrl-C, exits or dies, it leaves at once, and the others get `PeerLost`.

        Raises:
            InvalidValue: The model is under FSDP, where every pass is collective.
        """
        if self._is_under_fsdp():
            raise InvalidValue(f"rank {self.group.rank}, uneven: under FSDP all ranks must make the same passes")
        return self._lockstep.uneven(lambda: self._first.device)

    def save_pretrained(self, folder: str | os.PathLike[str], **options: Any) -> None:
        """Gathers all experts on rank 0, which writes an ordinary checkpoint. Collective.

        The checkpoint is complete when the call returns, and loads on any number of ranks or without Ferry. Rank 0
        needs host memory for the whole model.

        Args:
            folder: Where to write.
            **options: Passed to transformers' `save_pretrained`.
        """
        ep = self._lockstep.prepare_to_save(self._first.device)
        state = self._gathered_state(ep) if self._mesh is None else _full_state(self._model)
        failures = torch.ones((), dtype=torch.int64, device=ep.device)
        try:
            if (self.group.rank if self._mesh is None else dist.get_rank()) == 0:
                self._write(folder, state, options)
            failures.zero_()
        finally:
            failures = gather_from_ranks(ep, failures).sum()
            if self._mesh is not None:
                self._mesh.sum_over_copies(failures)
        if failures:
            raise PeerRefused(f"rank {self.group.rank}, save_pretrained: rank 0 could not write; see its error", [0])

    def close(self) -> None:
        """Frees the exchange, after which the model cannot run.

        It may be called twice, and ranks may close in any order. Garbage collection and the end of the process free the
        exchange too.
        """
        self._lockstep.close()

    def __getstate__(self) -> NoReturn:
        raise InvalidValue(f"rank {self.group.rank}: a sharded model cannot be pickled or copied; {_HOW_TO_SAVE}")

    def _is_under_fsdp(self) -> bool:
        return any(hasattr(each, "_is_fsdp_managed_module") for each in self._model.modules())

    def _serving_after(self, generate: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(generate)
        def generate_and_serve(*arguments: Any, **options: Any) -> Any:
            # Under FSDP, transformers itself keeps every rank's passes going until all have finished.
            with contextlib.nullcontext() if (is_even := self._is_under_fsdp()) else self.uneven():
                inputs = [*arguments[:1], *(options.get(name) for name in ("inputs", "input_ids", "inputs_embeds"))]
                prompts = next((each for each in inputs if isinstance(each, torch.Tensor)), None)
                if prompts is not None and prompts.shape[:1] == (0,):
                    if is_even:
                        generate(prompts.new_zeros(1, 1, dtype=torch.long), max_new_tokens=1, synced_gpus=True)
                    return self._no_sequences(prompts, options)
                return generate(*arguments, **{"synced_gpus": True} | options if is_even else options)

        return generate_and_serve

    def _no_sequences(self, prompts: torch.Tensor, options: dict[str, Any]) -> Any:
        """The result for an empty batch, which transformers cannot run."""
        from transformers.generation.utils import GenerateDecoderOnlyOutput

        sequences: Any = prompts.new_empty(prompts.shape[:2], dtype=torch.long)
        config = options.get("generation_config") or self._model.generation_config
        as_dict = options.get("return_dict_in_generate", config.return_dict_in_generate)
        return GenerateDecoderOnlyOutput(sequences=sequences) if as_dict else sequences

    def _gathered_state(self, ep: Exchange) -> dict[str, Any]:
        """On rank 0, that of the unsharded model."""
        state: dict[str, Any] = self._model.state_dict()
        for name, layer in self._layers.items():
            for entry in layer.seated:
                collect_expert_keys(state, key := f"{name}.{entry}", layer.placement.num_experts)
                state[key] = self._gather(ep, getattr(layer, entry))
        return state

    def _gather(self, ep: Exchange, weight: torch.Tensor) -> torch.Tensor:
        """All ranks' `weight`, on rank 0's CPU. One rank sends at a time, which spares rank 0's GPU."""
        rows = weight.detach().flatten(0, -2)
        parts = []
        for sender in range(self.group.size):
            sent = rows if sender == self.group.rank else rows[:0]
            to_rank_0 = torch.zeros(len(sent), 1, dtype=torch.int32, device=rows.device)
            parts.append(ep.dispatch(sent, to_rank_0, num_experts=1).rows.cpu())
        return torch.cat(parts).view(-1, *weight.shape[1:])

    def _write(self, folder: str | os.PathLike[str], state: dict[str, Any], options: dict[str, Any]) -> None:
        # In both cases transformers would return without having written anything.
        if os.path.isfile(folder):
            raise InvalidValue(f"rank 0, save_pretrained: folder is {str(folder)!r}, which is a file; name a folder")
        if dist.is_available() and dist.is_initialized() and dist.get_rank() != 0:
            raise InvalidValue(
                f"rank 0, save_pretrained: this is rank {dist.get_rank()} of torch.distributed, and transformers "
                "writes only on its rank 0; save from the group that starts with that rank"
            )
        type(self._model).save_pretrained(self._model, folder, state_dict=state, **options)

    def _save_adapter(self, module: Any, *arguments: Any, **options: Any) -> Any:
        """Saving more is not made collective, because it is usually asked of one rank, which would wait for ever."""
        if getattr(module, "_hf_peft_config_loaded", False):
            return type(module).save_pretrained(module, *arguments, **options)
        raise InvalidValue(f"rank {self.group.rank}, save_pretrained: the model's experts are sharded; {_HOW_TO_SAVE}")


def _full_state(model: Any) -> dict[str, Any]:
    """On the CPU of the world's rank 0."""
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
