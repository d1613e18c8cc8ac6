"""Load and save a pretrained DDPM, and load a saved adapter."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from hometune import common, files, hub, recipes
from hometune.common import InputError

script = recipes.load_script(recipes.DIFFUSION)
MAX_IMAGE_SIZE = 256
# The UNet's modules as named in runs of version 0.4.0 and earlier.
RENAMED_MODULES = {"enter": "conv_in", "leave": "conv_out", "shrink": "downsample", "narrow": "upsample"}
RENAMED_MODULES |= {"shape": "class_embedding"}


def import_diffusers() -> Any:
    try:
        import diffusers
    except ImportError:
        raise InputError("Pretrained diffusion models need an extra: pip install diffusers") from None
    diffusers.logging.set_verbosity_error()
    return diffusers


def get_component_directory(directory: Path, component: str) -> Path:
    """Older pipelines keep all components in one directory."""
    return directory / component if (directory / component).is_dir() else directory


def load_ddpm(name: str, device: torch.device) -> tuple[Any, Any, str]:
    """Return an unconditional DDPM as the script's Diffusion, its scheduler, and a hash. No remote code is run."""
    diffusers, directory = import_diffusers(), hub.get_model_directory(name, ["model_index.json"])
    unet_directory = get_component_directory(directory, "unet")
    if (class_name := hub.read_config(unet_directory).get("_class_name")) != "UNet2DModel":
        raise InputError(f"{name} is a {class_name}; expected an unconditional UNet2DModel.")
    unet = hub.load_pretrained(diffusers.UNet2DModel, unet_directory, use_safetensors=True, low_cpu_mem_usage=False)
    scheduler = hub.load_pretrained(diffusers.DDPMScheduler, get_component_directory(directory, "scheduler"))
    config, prediction_type = unet.config, scheduler.config.prediction_type
    if (config.in_channels, config.out_channels) != (3, 3) or unet.class_embedding or (directory / "vqvae").exists():
        raise InputError(f"{name} is not an unconditional model of RGB pixels.")
    if prediction_type not in ("epsilon", "v_prediction") or config.time_embedding_type == "fourier":
        raise InputError(f"{name} is not a DDPM with epsilon or v prediction.")
    if not isinstance(config.sample_size, int) or config.sample_size > MAX_IMAGE_SIZE:
        raise InputError(f"{name} has sample_size {config.sample_size}; the limit is a square of {MAX_IMAGE_SIZE}.")
    network = unet.eval().requires_grad_(False).to(device, memory_format=torch.channels_last)
    model = script.Diffusion(network, scheduler.alphas_cumprod.sqrt().to(device), prediction_type)
    return model, scheduler, hub.hash_model(unet_directory)


def save_ddpm(unet: Any, scheduler: Any, directory: Path) -> None:
    """Write one flat directory, which DDPMPipeline.from_pretrained loads."""
    unet.register_to_config(_name_or_path="")  # It would hold a local path.
    unet.to(memory_format=torch.contiguous_format).save_pretrained(directory)
    scheduler.save_pretrained(directory)
    components = {"unet": ["diffusers", "UNet2DModel"], "scheduler": ["diffusers", "DDPMScheduler"]}
    files.write_json(directory / "model_index.json", {"_class_name": "DDPMPipeline", **components})


def load_tensors(path: Path) -> Mapping[str, Tensor]:
    """Return the tensors of a file under the current module names, without PEFT's prefix."""
    tensors = safetensors.torch.load_file(path)
    names = {name: name.removeprefix(common.PEFT_PREFIX).split(".", 1) for name in tensors}
    return {f"{RENAMED_MODULES.get(module, module)}.{rest}": tensors[name] for name, (module, rest) in names.items()}


def load_adapter(network: nn.Module, directory: Path) -> None:
    """Apply both parts of a saved adapter to its base network: the directly trained tensors, then LoRA."""
    config = json.loads((directory / "adapter_config.json").read_bytes())
    unexpected = network.load_state_dict(load_tensors(directory / "whole.safetensors"), strict=False).unexpected_keys
    lora_weights = load_tensors(directory / "adapter_model.safetensors")
    pattern = "|".join({re.escape(name.split(".lora_")[0]) for name in lora_weights})
    common.add_lora(network, pattern, config["r"], config["lora_alpha"])
    if unexpected := unexpected + network.load_state_dict(lora_weights, strict=False).unexpected_keys:
        raise InputError(f"The adapter in {directory} is for another model: this one has no {unexpected[0]}.")
