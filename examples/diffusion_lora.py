"""Fine-tune a Flux model with LoRA on your own images, across all your devices.

    python examples/diffusion_lora.py photos --model black-forest-labs/FLUX.1-dev --output my-style

Each image in the folder has its caption in a text file of the same name, as in dog.jpg and dog.txt. The
output folder gets the adapter, which `FluxPipeline.load_lora_weights` reads without pipehelper.
"""

import argparse
import gc
import math
import sys
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path

import charset_normalizer
import peft
import torch
from diffusers import FluxPipeline
from PIL import Image, ImageOps
from rich.progress import Progress, track
from torch import Tensor, nn
from torch.nn import functional

from pipehelper.integrations.diffusers import load

Example = tuple[Tensor, Tensor, Tensor]  # the latents, the embedded caption, and its pooled embedding


def read_caption(path: Path) -> str:
    # Old code pages are not guessed, because a wrong guess would garble the caption silently.
    match = charset_normalizer.from_path(path, cp_isolation=["utf_8", "utf_16"], threshold=math.inf).best()
    if match is None or "\0" in (text := str(match)):
        raise ValueError(f"{path} is not UTF-8 text, or has NUL characters. Save it again as UTF-8.")
    if not text.strip():
        raise ValueError(f"{path} is empty. Describe the image in it.")
    return unicodedata.normalize("NFC", " ".join(text.split()))


def read_image(path: Path, size: int) -> Image.Image:
    """Upright, on white where it is transparent, and cropped to a square."""
    try:
        with Image.open(path) as file:
            if file.mode.startswith(("I", "F")):
                raise ValueError("it has more than 8 bits a channel")
            image = ImageOps.fit(ImageOps.exif_transpose(file).convert("RGBA"), (size, size))
    except (OSError, ValueError) as error:
        raise ValueError(f"Cannot read {path}: {error}. Save it again as a JPEG or an 8-bit PNG.") from None
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def read_folder(folder: Path, size: int) -> list[tuple[Image.Image, str]]:
    files = [path for path in sorted(folder.iterdir()) if not path.name.startswith(".")]
    images = [path for path in files if path.suffix.lower() in (".jpg", ".jpeg", ".png", ".webp", ".bmp")]
    captions = {path.stem: path for path in files if path.suffix.lower() == ".txt"}
    if not images:
        raise ValueError(f"{folder} has no JPEG, PNG, WebP or BMP image. Subfolders are not searched.")
    if lone := [path for path in images if path.stem not in captions]:
        raise ValueError(f"{lone[0]} has no caption. Write one in {lone[0].with_suffix('.txt')}.")
    if lone := sorted(captions.keys() - {path.stem for path in images}):
        raise ValueError(f"{captions[lone[0]]} has no JPEG, PNG, WebP or BMP image. Add one, or remove it.")
    return [(read_image(path, size), read_caption(captions[path.stem])) for path in images]


@torch.no_grad()
def encode(
    name: str, pairs: Sequence[tuple[Image.Image, str]], device: torch.device, dtype: torch.dtype
) -> list[Example]:
    """Encode everything once, so that the encoders need no room during training."""
    if (kind := FluxPipeline.load_config(name).get("_class_name")) != "FluxPipeline":
        raise ValueError(f"{name} is a {kind}, and this script trains a FluxPipeline. Give another --model.")
    encoders = FluxPipeline.from_pretrained(name, transformer=None, dtype=dtype).to(device)
    vae, examples = encoders.vae, []
    for image, caption in track(pairs, "Encoding"):
        pixels = encoders.image_processor.preprocess(image).to(device, dtype)
        latents = (
            vae.encode(pixels).latent_dist.mode() - vae.config.shift_factor
        ) * vae.config.scaling_factor
        text, pooled, _ = encoders.encode_prompt(caption, device=device)
        examples.append((latents[0].cpu(), text[0].cpu(), pooled[0].cpu()))
    return examples


def flow_matching_loss(model: nn.Module, latents: Tensor, text: Tensor, pooled: Tensor) -> Tensor:
    patches = functional.pixel_unshuffle(latents, 2)  # Flux reads two by two latents as one token
    places = torch.cartesian_prod(*map(torch.arange, (1, *patches.shape[2:])))
    clean = patches.flatten(2).transpose(1, 2)
    noise, level = torch.randn_like(clean), torch.randn(len(clean), 1, 1).to(clean).sigmoid()
    velocity = model(
        hidden_states=torch.lerp(clean, noise, level),
        encoder_hidden_states=text,
        pooled_projections=pooled,
        timestep=level.flatten(),
        guidance=clean.new_ones(len(clean)) if model.config.guidance_embeds else None,
        img_ids=places.to(clean.device),
        txt_ids=clean.new_zeros(text.shape[1], 3),
    ).sample
    return functional.mse_loss(velocity.float(), (noise - clean).float())


def fine_tune(options: argparse.Namespace) -> list[float]:
    pairs = read_folder(options.folder, options.size)
    options.output.mkdir(parents=True, exist_ok=True)  # so that a bad path fails before the training
    found = torch.accelerator.current_accelerator(check_available=True)
    device = torch.device(options.devices[0] if options.devices else found or "cpu")
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    examples = encode(options.model, pairs, device, dtype)
    gc.collect()  # the plan goes by the memory that is free, so the encoders must be gone

    # The weights are frozen, so the plan need not leave room for an optimizer's state.
    settings = {"chunks": options.chunks, "recompute": options.recompute, "optimizer": "none"}
    pipe = load(options.model, options.devices, subfolder="transformer", dtype=dtype, **settings)
    print(pipe.plan)
    model = pipe.model.requires_grad_(False).train()
    torch.manual_seed(0)
    targets = ["to_q", "to_k", "to_v", "to_out.0"]
    lora = peft.LoraConfig(r=options.rank, lora_alpha=options.rank, target_modules=targets)
    model.add_adapter(lora)
    adapter = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in adapter:
        parameter.data = parameter.data.float()  # small updates would be lost in bfloat16
    optimizer, losses = torch.optim.AdamW(adapter, options.learning_rate), []

    with Progress() as progress:
        bar = progress.add_task("Training", total=options.steps)
        for _ in range(options.steps):
            batch = [examples[index] for index in torch.randint(len(examples), (options.batch_size,))]
            loss = flow_matching_loss(model, *(torch.stack(x).to(device) for x in zip(*batch, strict=True)))
            loss.backward()
            nn.utils.clip_grad_norm_(adapter, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            progress.update(bar, advance=1, description=f"Training, loss {losses[-1]:.4f}")

    weights = {name: tensor.cpu() for name, tensor in peft.get_peft_model_state_dict(model).items()}
    FluxPipeline.save_lora_weights(options.output, transformer_lora_layers=weights)
    print(f"The adapter is in {options.output}")
    return losses


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be positive, not {text}")
        return value

    return number


def main(arguments: Sequence[str] | None = None) -> list[float]:
    """Return the loss of each step."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add, count = parser.add_argument, positive(int)
    add("folder", type=Path, help="images with their captions")
    add("--model", required=True, help="hub name or folder of a Flux pipeline")
    add("--output", type=Path, default=Path("flux-adapter"), help="folder to write to (%(default)s)")
    add("--devices", type=lambda text: text.split(","), help="as in cuda:0,cuda:1 (all)")
    add("--size", type=count, default=512, help="side of the images in pixels (%(default)s)")
    add("--steps", type=count, default=500, help="optimizer steps (%(default)s)")
    add("--batch-size", type=count, default=4, help="images in a step, which overlap (%(default)s)")
    add("--chunks", type=count, help="micro-batches in a step (chosen by size)")
    add("--rank", type=count, default=16, help="of the adapter (%(default)s)")
    add("--learning-rate", type=positive(float), default=1e-4, help="(%(default)s)")
    add("--recompute", action="store_true", help="trade time for memory")
    options = parser.parse_args(arguments)
    if options.size % 16:
        parser.error("--size must be a multiple of 16")
    try:
        return fine_tune(options)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
