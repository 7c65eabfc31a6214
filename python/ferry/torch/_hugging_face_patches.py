"""Every change that Ferry makes to accelerate, `Trainer` and PEFT's saving, which write from one rank only."""

from typing import Any

from ferry.errors import InvalidValue
from ferry.torch._expert_module import ExpertModule, StateForm, state_form
from ferry.torch._patching import Original, installer, patch_on_import


@installer
def _install() -> None:
    patch_on_import("accelerate.accelerator", "Accelerator.save_state", _save_state)
    patch_on_import("accelerate.accelerator", "Accelerator.save_model", _save_model)
    patch_on_import("transformers.trainer", "Trainer.train", _train)
    for module in ("peft", "peft.peft_model"):
        patch_on_import(module, "get_peft_model_state_dict", _adapter_state)


def _experts_in(*models: Any) -> list[ExpertModule]:
    return [each for model in models for each in model.modules() if isinstance(each, ExpertModule)]


def _refuse_to_save(call: str, *models: Any) -> None:
    if module := next((each for each in _experts_in(*models) if each.is_opaque), None):
        raise InvalidValue(
            f"rank {module.group.rank}: accelerate's {call} would write only rank 0's experts; save with "
            "torch.distributed.checkpoint on every rank"
        )


def _save_state(original: Original, accelerator: Any, *rest: Any, **options: Any) -> Any:
    _refuse_to_save("save_state", *accelerator._models)
    return original(accelerator, *rest, **options)


def _save_model(original: Original, accelerator: Any, model: Any, *rest: Any, **options: Any) -> Any:
    _refuse_to_save("save_model", model)
    return original(accelerator, model, *rest, **options)


def _train(original: Original, trainer: Any, *rest: Any, **options: Any) -> Any:
    """Before any work is lost."""
    model, experts = trainer.model, [each for each in _experts_in(trainer.model) if each.group.size > 1]
    saves_only_adapters = hasattr(model, "peft_config") and not any(each.trains for each in experts)
    if experts and trainer.args.save_strategy != "no" and not saves_only_adapters:
        raise InvalidValue(
            f"rank {experts[0].group.rank}: Trainer would save only rank 0's experts. Load the model with "
            'DistributedConfig(ep_implementation="ferry"); or pass save_strategy="no", and afterwards call '
            "model.sharding.save_pretrained(folder) on every rank"
        )
    return original(trainer, *rest, **options)


def _adapter_state(original: Original, model: Any, *rest: Any, **options: Any) -> Any:
    """It filters the model's state dict, and putting experts in order for that may be collective."""
    with state_form([each for each in _experts_in(model) if not each.trains], StateForm.BY_SEAT):
        return original(model, *rest, **options)
