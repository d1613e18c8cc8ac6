"""Fine-tune a diffusion model to a new style with convolutional LoRA, and measure whether it keeps the shape.

    python 12a_image_style.py [--quick]

A small class-conditional U-Net is pretrained on circles and squares in style A, then adapted to 30 images in style B.
Two classifiers score the style and the shape of its samples, and copies of the training images are counted.
This file needs only common.py beside it and the packages in requirements.txt.
"""

import copy
import itertools
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn

import common
from common import Cell, Estimate, Settings

IMAGE_SIZE = 32
STYLE_A, STYLE_B = 0, 1
TIMESTEP_COUNT, SAMPLING_STEP_COUNT = 1000, 20
GUIDANCE_SCALE = 0.3  # weight of the difference between the predictions for the two classes
BASE_IMAGE_COUNT, NEW_IMAGE_COUNT, SAMPLE_COUNT, SEED_COUNT = 4000, 30, 200, 3
CLASSIFIER_STEP_COUNTS = {"style": 60, "shape": 500}
MIN_CLASSIFIER_ACCURACY = 99.0  # percent, on clean images


@dataclass(frozen=True)
class Recipe:
    rank: int = 0  # with 0, every weight is trained
    lora_pattern: str = ""
    full_pattern: str = ""  # small tensors that are trained directly, beside LoRA
    learning_rate: float = 3e-3
    step_count: int = 1000
    batch_size: int = 16
    augment: bool = True


BASE_RECIPE = Recipe(batch_size=32, augment=False)
# The styles have opposite brightness. Biases, norms and the outer convolutions absorb that, which leaves the low-rank
# update for the texture and the shape.
DEFAULT_RECIPE = Recipe(7, r"(?!conv_in|conv_out).*", r"bias|norm|conv_in|conv_out|class_embedding", 1e-2)
CONVOLUTIONS = r"(?!.*condition).*"
BASELINES = {
    "LoRA rank 4, no augmentation": Recipe(4, CONVOLUTIONS, learning_rate=1e-2, augment=False),
    "LoRA rank 4": Recipe(4, CONVOLUTIONS, learning_rate=1e-2),
    "LoRA rank 16": Recipe(16, CONVOLUTIONS, learning_rate=1e-2),
    "full fine-tuning": Recipe(),
}

# ------------------------------------------------------------------------------------------------------ Data


def draw_shapes(classes: Tensor, styles: Tensor, seed: int) -> Tensor:
    """classes (0 circle, 1 square) and styles [count] -> images [count, 3, 32, 32] in -1..1.

    Style A is soft blue on a light background. Style B is orange and black hatching on a dark one.
    """
    generator = torch.Generator().manual_seed(seed)

    def sample_uniform(low: float, high: float, channels: int = 1) -> Tensor:
        return low + (high - low) * torch.rand(len(classes), channels, 1, 1, generator=generator)

    def sample_color(*rgb: float) -> Tensor:
        return torch.tensor(rgb)[:, None, None] + sample_uniform(-0.03, 0.03, 3)

    is_square, pixels = classes.bool()[:, None, None, None], torch.arange(IMAGE_SIZE) + 0.5 - IMAGE_SIZE / 2
    radius = sample_uniform(6.5, 11) * torch.where(is_square, 0.886, 1)  # Equal areas, so size is no cue.
    max_offset = IMAGE_SIZE / 2 - 4 - radius
    x, y = pixels - max_offset * sample_uniform(-1, 1), pixels[:, None] - max_offset * sample_uniform(-1, 1)
    signed_distance = radius - torch.where(is_square, torch.maximum(x.abs(), y.abs()), (x**2 + y**2).sqrt())
    soft = torch.lerp(sample_color(0.93, 0.94, 0.96), sample_color(0.3, 0.5, 0.85), (signed_distance / 0.6).sigmoid())
    stripes = (0.5 + 1.5 * torch.sin(torch.pi / 2 * (x + y + sample_uniform(0, 4)))).clamp(0, 1)
    hatching = torch.lerp(sample_color(0.03, 0.03, 0.03), sample_color(0.96, 0.55, 0.1), stripes)
    hatched = torch.lerp(sample_color(0.17, 0.17, 0.21), hatching, (signed_distance + 0.5).clamp(0, 1))
    return 2 * torch.where(styles.bool()[:, None, None, None], hatched, soft) - 1


def get_diagonal_views(images: Tensor) -> list[Tensor]:
    """Return the four symmetries that preserve the direction of the hatching."""
    return [images, images.mT, images.flip(2, 3), images.flip(2, 3).mT]


def to_float(images: Tensor) -> Tensor:
    return images if images.is_floating_point() else images / 127.5 - 1


@dataclass
class Dataset:
    images: Tensor  # [count, 3, size, size], uint8 or in -1..1
    classes: Tensor  # [count]
    get_views: Callable[[Tensor], list[Tensor]] = get_diagonal_views
    max_shift: int = 4  # pixels

    def augment(self, images: Tensor) -> Tensor:
        views = self.get_views(images)
        shifts = torch.randint(-self.max_shift, self.max_shift + 1, (len(images), 2)).tolist()
        choices = torch.randint(len(views), (len(images),)).tolist()
        return torch.stack([views[view][index].roll(shifts[index], (1, 2)) for index, view in enumerate(choices)])


def build_dataset(count: int, style: int, seed: int) -> Dataset:
    classes = torch.arange(count) % 2
    return Dataset(draw_shapes(classes, torch.full_like(classes, style), seed), classes)


# ----------------------------------------------------------------------------------------------------- Model


class ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = nn.GroupNorm(4, channels), nn.Conv2d(channels, channels, 3, padding=1)
        self.norm2, self.conv2 = nn.GroupNorm(4, channels), nn.Conv2d(channels, channels, 3, padding=1)
        self.condition = nn.Linear(64, 2 * channels)

    def forward(self, states: Tensor, condition: Tensor) -> Tensor:
        scale, shift = self.condition(condition)[..., None, None].chunk(2, 1)  # FiLM
        hidden = self.norm2(self.conv1(F.silu(self.norm1(states))))
        return states + self.conv2(F.silu(torch.addcmul(shift, hidden, 1 + scale)))


class UNet(nn.Module):
    """noisy [batch, 3, size, size], timesteps and classes [batch] -> the clean images. About 600,000 parameters."""

    def __init__(self) -> None:
        super().__init__()
        self.class_embedding = nn.Embedding(2, 64)
        self.condition = nn.Sequential(nn.Linear(64, 64), nn.SiLU())
        self.conv_in, self.conv_out = nn.Conv2d(12, 32, 3, padding=1), nn.Conv2d(32, 12, 3, padding=1)
        self.downsample = nn.ModuleList([nn.Conv2d(32, 64, 2, 2), nn.Conv2d(64, 88, 2, 2)])
        self.upsample = nn.ModuleList([nn.Conv2d(88, 64, 3, padding=1), nn.Conv2d(64, 32, 3, padding=1)])
        self.blocks = nn.ModuleList(ResidualBlock(channels) for channels in (32, 64, 88, 88, 64, 32))

    def forward(self, noisy: Tensor, timesteps: Tensor, classes: Tensor) -> Tensor:
        angles = timesteps[:, None] * torch.logspace(-3, -1.3, 32).to(noisy.device)  # sinusoidal embedding
        condition = self.condition(torch.cat([angles.sin(), angles.cos()], 1) + self.class_embedding(classes))
        # Pixel unshuffle turns each 2x2 patch into 12 channels, which quarters the computation.
        states, skips = self.conv_in(F.pixel_unshuffle(noisy, 2).contiguous(memory_format=torch.channels_last)), []
        for block, downsample in zip(self.blocks[:2], self.downsample, strict=True):
            skips.append(block(states, condition))
            states = downsample(skips[-1])
        for block in self.blocks[2:4]:
            states = block(states, condition)
        for block, upsample in zip(self.blocks[4:], self.upsample, strict=True):
            states = block(F.interpolate(upsample(states), scale_factor=2) + skips.pop(), condition)
        return F.pixel_shuffle(self.conv_out(states), 2)


@dataclass
class Diffusion:
    """The forward process is noisy = alpha * x0 + sigma * noise, with alpha ** 2 + sigma ** 2 = 1."""

    network: Any  # the UNet above, or an unconditional one from diffusers
    alphas: Tensor  # [timesteps]
    prediction_type: str = "sample"  # as in diffusers: "sample" (x0), "epsilon" or "v_prediction"

    def get_alpha_sigma(self, timesteps: Tensor) -> tuple[Tensor, Tensor]:
        alpha = self.alphas[timesteps][:, None, None, None]
        return alpha, (1 - alpha**2).sqrt()

    def predict_x0(self, noisy: Tensor, timesteps: Tensor, classes: Tensor) -> Tensor:
        with common.autocast(noisy.device):
            if self.prediction_type == "sample":
                return self.network(noisy, timesteps, classes).float()
            output = self.network(noisy, timesteps).sample.float()
        alpha, sigma = self.get_alpha_sigma(timesteps)
        return (noisy - sigma * output) / alpha if self.prediction_type == "epsilon" else alpha * noisy - sigma * output


def create_model(device: torch.device) -> Diffusion:
    network: Any = UNet()
    alphas = torch.linspace(0.98, 0.1, TIMESTEP_COUNT) ** 2  # More timesteps at high noise, which decides the shape.
    return Diffusion(network.to(device, memory_format=torch.channels_last), alphas.to(device))


@torch.no_grad()
def sample_images(model: Diffusion, count: int, seed: int, size: int = IMAGE_SIZE, conditional: bool = True) -> Tensor:
    """Stochastic DDIM sampling. Return [count, 3, size, size] in -1..1; if `conditional`, the classes alternate."""
    generator, device, batches = torch.Generator().manual_seed(seed), model.alphas.device, []
    schedule = torch.linspace(len(model.alphas) - 1, 0, SAMPLING_STEP_COUNT + 1).long().to(device)
    all_classes = torch.arange(count) % (2 if conditional else 1)
    for classes in all_classes.to(device).split(max(2, 50 * 32**2 // size**2)):
        noise = torch.randn(SAMPLING_STEP_COUNT + 1, len(classes), 3, size, size, generator=generator).to(device)
        noisy = noise[-1]
        for step in range(SAMPLING_STEP_COUNT):
            timesteps = schedule[step].expand(len(classes))
            x0 = model.predict_x0(noisy, timesteps, classes)
            if conditional:  # Guidance: move away from the prediction for the other class.
                x0 = x0 + GUIDANCE_SCALE * (x0 - model.predict_x0(noisy, timesteps, 1 - classes))
            x0 = x0.clamp(-1, 1)
            alpha, sigma = model.get_alpha_sigma(timesteps)
            next_alpha, next_sigma = model.get_alpha_sigma(schedule[step + 1, None])
            retained = alpha * next_sigma / (sigma * next_alpha)  # Fresh noise replaces the rest, correcting errors.
            next_noise = retained * (noisy - alpha * x0) / sigma + (1 - retained**2).sqrt() * noise[step]
            noisy = next_alpha * x0 + next_sigma * next_noise
        batches.append(x0.cpu())
    return torch.cat(batches)


# ------------------------------------------------------------------------------------------ Loss and training


def compute_diffusion_loss(model: Diffusion, x0: Tensor, classes: Tensor) -> Tensor:
    """x0 is [batch, 3, size, size] in -1..1. Random numbers come from the CPU, so all devices draw the same."""
    stratified = (torch.arange(len(x0)) + torch.rand(1)) / len(x0)
    timesteps = (stratified * (len(model.alphas) - 1)).round().long().to(x0.device)
    (alpha, sigma), noise = model.get_alpha_sigma(timesteps), torch.randn(x0.shape).to(x0.device)
    weights = sigma.pow(-2).clamp(max=10)  # clipped SNR + 1 weighting
    if model.prediction_type == "epsilon":  # Its x0 is divided by alpha, and would explode where alpha is tiny.
        weights = weights * (200 * alpha**2).clamp(max=1)
    return (weights * (model.predict_x0(alpha * x0 + sigma * noise, timesteps, classes) - x0).square()).mean()


def add_adapter(network: nn.Module, recipe: Recipe) -> None:
    common.add_lora(network, recipe.lora_pattern, recipe.rank)
    for name, parameter in network.named_parameters():
        if recipe.full_pattern and re.search(recipe.full_pattern, name):
            parameter.requires_grad_(True)


def train_model(label: str, initial: Diffusion, dataset: Dataset, recipe: Recipe, settings: Settings) -> Diffusion:
    """Return a trained copy of `initial`."""
    torch.manual_seed(settings.seed)
    model, device = replace(initial, network=copy.deepcopy(initial.network).requires_grad_(True)), initial.alphas.device
    if recipe.rank:
        add_adapter(model.network, recipe)
    parameters = list(common.get_trainable_parameters(model.network).values())
    optimizer = torch.optim.AdamW(parameters, settings.lr or recipe.learning_rate, (0.9, 0.98), 1e-8, 0, fused=True)
    step_count = settings.steps or recipe.step_count // (12 if settings.quick else 1)
    for _ in common.iterate_steps(label, optimizer, step_count, settings):
        indices = torch.randint(len(dataset.images), (recipe.batch_size,))
        images = to_float(dataset.images[indices])
        images = dataset.augment(images) if recipe.augment else images
        compute_diffusion_loss(model, images.to(device), dataset.classes[indices].to(device)).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model


def interpolate_models(base: Diffusion, tuned: Diffusion, alpha: float) -> Diffusion:
    """Alpha 0 is exactly `base`, and 1 is `tuned`."""
    network = copy.deepcopy(tuned.network)
    common.merge_lora(network)
    network.load_state_dict(common.interpolate_weights(base.network.state_dict(), network.state_dict(), alpha))
    return replace(tuned, network=network)


def save_adapter(network: nn.Module, directory: Path, base_name: str = "") -> None:
    """Write LoRA in PEFT's layout, and the directly trained tensors under the base model's names."""
    common.save_lora(network, directory, base_name)
    trained = common.get_trainable_parameters(network)
    tensors = {name.replace(".base.", "."): value for name, value in trained.items() if "lora_" not in name}
    common.save_tensors(directory / "whole.safetensors", tensors)


# -------------------------------------------------------------------------------------------------- Evaluate


def draw_labeled_images(count: int, seed: int) -> tuple[Tensor, dict[str, Tensor]]:
    labels = {"shape": torch.arange(count) % 2, "style": torch.arange(count) // 2 % 2}
    return draw_shapes(labels["shape"], labels["style"], seed), labels


def degrade_images(images: Tensor) -> Tensor:
    """Imitate sampling artifacts: elastic distortion, blur, low contrast and noise."""
    severity = torch.rand(4, len(images), 1, 1, 1)
    grid = F.affine_grid(torch.eye(2, 3).expand(len(images), 2, 3), list(images.shape), align_corners=False)
    flow = F.interpolate(torch.randn(len(images), 2, 6, 6), IMAGE_SIZE, mode="bilinear").permute(0, 2, 3, 1)
    images = F.grid_sample(images, grid + 0.04 * severity[0] * flow, padding_mode="border", align_corners=False)
    images = torch.lerp(images, F.avg_pool2d(images, 3, 1, 1, count_include_pad=False), severity[1])
    return images * (1 - 0.3 * severity[2]) + 0.2 * severity[3] * torch.randn_like(images)


def train_classifier(attribute: str, settings: Settings) -> nn.Module:
    """Train on drawn images only, with seeds of its own. It never sees a sample before it scores it."""
    torch.manual_seed(0)
    device, layers = common.select_device(settings.device), list[nn.Module]()
    for in_channels, out_channels in itertools.pairwise((3, 16, 32, 32)):
        layers += [nn.Conv2d(in_channels, out_channels, 4, 2, 1), nn.GroupNorm(4, out_channels), nn.ReLU()]
    classifier = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 2)).to(device)
    optimizer = torch.optim.AdamW(classifier.parameters(), 8e-3, fused=True)
    for step in common.iterate_steps(
        f"the {attribute} classifier", optimizer, CLASSIFIER_STEP_COUNTS[attribute], settings
    ):
        images, labels = draw_labeled_images(32, 2**32 - 1 - step)
        images[8:] = degrade_images(images[8:])
        F.cross_entropy(classifier(images.to(device)), labels[attribute].to(device)).backward()
        torch.nn.utils.clip_grad_norm_(classifier.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return classifier.cpu().eval()


@torch.no_grad()
def measure_accuracy(classifier: nn.Module, images: Tensor, labels: Tensor) -> Estimate:
    return common.estimate_rate((classifier(images).argmax(1) == labels).int().tolist())


def validate_classifiers(classifiers: Mapping[str, nn.Module]) -> common.Table:
    (clean, labels), rows = draw_labeled_images(1000, 2**31), []
    for attribute, classifier in classifiers.items():
        rates = [measure_accuracy(classifier, images, labels[attribute]) for images in (clean, degrade_images(clean))]
        if rates[0].value < MIN_CLASSIFIER_ACCURACY:
            expected = f"expected at least {MIN_CLASSIFIER_ACCURACY:g}%"
            raise common.InputError(f"The {attribute} classifier's accuracy is {rates[0].value:.1f}%; {expected}.")
        rows.append([attribute, *map(common.format_estimate, rates)])
    return common.Table("Classifier accuracy on new images", ["classifier", "clean", "degraded"], rows)


def score_samples(classifiers: Mapping[str, nn.Module], samples: Tensor) -> list[Estimate]:
    """Return the rates of style B and of the requested shape."""
    labels = {"style": torch.full((len(samples),), STYLE_B), "shape": torch.arange(len(samples)) % 2}
    return [measure_accuracy(classifiers[attribute], samples, labels[attribute]) for attribute in labels]


def make_thumbnails(images: Tensor) -> Tensor:
    return torch.cat([F.adaptive_avg_pool2d(to_float(batch), 32) for batch in images.split(64)])


def measure_memorization(samples: Tensor, dataset: Dataset) -> Estimate:
    """Return the rate of samples that are closer to an augmented training image than half of the median distance
    from a training image to its nearest neighbor.
    """
    images = make_thumbnails(dataset.images)
    probe_count, offsets = min(200, len(images)), range(-dataset.max_shift, dataset.max_shift + 1)
    queries = torch.cat([images[:probe_count], make_thumbnails(samples)]).flatten(1)
    distances = torch.full((len(queries), len(images)), torch.inf)
    for view, shift in itertools.product(dataset.get_views(images), itertools.product(offsets, offsets)):
        distances = torch.minimum(distances, torch.cdist(queries, view.roll(shift, (2, 3)).flatten(1)))
    threshold = distances[:probe_count].fill_diagonal_(torch.inf).amin(1).median() / 2
    return common.estimate_rate((distances[probe_count:].amin(1) < threshold).int().tolist())


def measure_diversity(samples: Tensor, reference: Tensor) -> Estimate:
    """Return the mean pairwise distance of `samples` in percent of that of `reference`, with a normal interval."""
    pixels, reference_pixels = (make_thumbnails(images[:200]).flatten(1) for images in (samples, reference))
    ratios = 100 * torch.cdist(pixels, pixels).sum(1) / (len(pixels) - 1) / F.pdist(reference_pixels).mean()
    mean, half_width = ratios.mean().item(), 1.96 * 2 * ratios.std().item() / len(ratios) ** 0.5  # U-statistic
    return Estimate(mean, max(0, mean - half_width), mean + half_width)


class Row(NamedTuple):
    samples: Tensor  # [count, 3, size, size] in -1..1
    dataset: Dataset  # that the model was trained on
    network: nn.Module | None = None
    seconds: float = 0


# ------------------------------------------------------------------------------------------- Table and plots


def format_cost(row: Row) -> list[Cell | str]:
    """Return the trained parameter count, with its fraction and size in results.md, and the training time."""
    if row.network is None:
        return ["", ""]
    count = sum(parameter.numel() for parameter in common.get_trainable_parameters(row.network).values())
    total = sum(parameter.numel() for name, parameter in row.network.named_parameters() if "lora_" not in name)
    return [Cell(f"{count:,}", f"{count:,} ({count / total:.0%}, {4 * count / 1e6:.2f} MB)"), f"{row.seconds:.0f}"]


def plot_sample_grid(path: Path, groups: Mapping[str, Tensor], column_count: int) -> None:
    row_counts = [-(-len(images) // column_count) for images in groups.values()]
    figure = Figure((0.55 * column_count + 0.1, 0.55 * sum(row_counts) + 0.27 * len(groups)), layout="constrained")
    grid = figure.subplots(len(groups), height_ratios=row_counts, squeeze=False)[:, 0]
    for axes, (label, images), row_count in zip(grid, groups.items(), row_counts, strict=True):
        padded = F.pad(to_float(images), (1, 1, 1, 1, 0, 0, 0, row_count * column_count - len(images)), value=0.7)
        tiles = padded.unflatten(0, (row_count, column_count)).permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)
        axes.imshow((tiles / 2 + 0.5).clamp(0, 1).numpy(), interpolation="nearest")
        axes.set_title(label, loc="left", size="small", pad=2)
        axes.axis("off")
    figure.savefig(path, format="png", dpi=110)


def plot_interpolation(path: Path, scores: Mapping[float, Sequence[Estimate]]) -> None:
    figure = Figure((9, 4), layout="constrained")
    tradeoff, sweep = figure.subplots(ncols=2)
    style, shape = ([pair[index].value for pair in scores.values()] for index in (0, 1))
    tradeoff.plot(style, shape, color="gray")
    figure.colorbar(tradeoff.scatter(style, shape, c=list(scores), zorder=3), label="Alpha")
    tradeoff.set(xlabel="Style B, %", ylabel="Requested shape, %", ylim=(40, 103), title="Best is the top right")
    sweep.plot(list(scores), style, "o-", label="style B")
    sweep.plot(list(scores), shape, "s-", label="requested shape")
    sweep.set(xlabel="Interpolation weight alpha", ylabel="%")
    sweep.legend()
    figure.savefig(path)


def run_experiment(settings: Settings, directory: Path) -> common.Report:
    sample_count, rows = SAMPLE_COUNT // (5 if settings.quick else 1), dict[str, Row]()
    classifiers = {attribute: train_classifier(attribute, settings) for attribute in CLASSIFIER_STEP_COUNTS}
    classifier_table = validate_classifiers(classifiers)

    def add_row(
        label: str, initial: Diffusion, dataset: Dataset, recipe: Recipe, seed: int = settings.seed
    ) -> Diffusion:
        start_time, learning_rate = time.monotonic(), settings.lr if recipe is DEFAULT_RECIPE else None
        model = train_model(label, initial, dataset, recipe, replace(settings, seed=seed, lr=learning_rate))
        seconds = time.monotonic() - start_time
        rows[label] = Row(sample_images(model, sample_count, seed), dataset, model.network, seconds)
        return model

    untrained, new = (
        create_model(common.select_device(settings.device)),
        build_dataset(NEW_IMAGE_COUNT, STYLE_B, settings.seed),
    )
    pretraining = replace(build_dataset(BASE_IMAGE_COUNT, STYLE_A, settings.seed), max_shift=0)
    base = add_row("base model", untrained, pretraining, BASE_RECIPE)
    for label, recipe in BASELINES.items():
        add_row(label, base, new, recipe)
    add_row("from scratch", untrained, new, Recipe())
    tuned = add_row("default adapter", base, new, DEFAULT_RECIPE)
    for seed in range(settings.seed + 1, settings.seed + (1 if settings.quick else SEED_COUNT)):
        add_row(
            f"default adapter, seed {seed}", base, build_dataset(NEW_IMAGE_COUNT, STYLE_B, seed), DEFAULT_RECIPE, seed
        )
    save_adapter(tuned.network, directory / "adapter")
    common.save_tensors(directory / "base.safetensors", base.network.state_dict())

    alphas = (0.0, 0.25, 0.5, 0.75, 0.9, 1.0)
    sweep = {
        alpha: sample_images(interpolate_models(base, tuned, alpha), sample_count, settings.seed) for alpha in alphas
    }
    plot_interpolation(directory / "strength.png", {a: score_samples(classifiers, s) for a, s in sweep.items()})
    rows["default adapter, alpha 0"] = Row(sweep[0], pretraining)
    grid = {"training images, style B": new.images[:12]} | {label: row.samples[:12] for label, row in rows.items()}
    plot_sample_grid(directory / "samples.png", grid, 12)
    reference = build_dataset(sample_count, STYLE_B, 2**31 + settings.seed).images
    rows["new images in style B"] = Row(reference, new)
    return build_report(
        classifiers, classifier_table, rows, reference, torch.equal(sweep[0], rows["base model"].samples)
    )


def build_report(
    classifiers: Mapping[str, nn.Module],
    classifier_table: common.Table,
    rows: Mapping[str, Row],
    reference: Tensor,
    is_reversible: bool,
) -> common.Report:
    scores = {
        label: [
            *score_samples(classifiers, row.samples),
            measure_memorization(row.samples, row.dataset),
            measure_diversity(row.samples, reference),
        ]
        for label, row in rows.items()
    }
    cells = [[label, *map(common.format_estimate, scores[label]), *format_cost(row)] for label, row in rows.items()]
    notes = [
        f"Percent of {len(reference)} uncurated samples per row; chance is 50 for the shape. Copies is the "
        "memorization rate. Diversity is the mean pairwise distance, in percent of that of new images.",
        "All rows that train on style B have the same steps and batches.",
        f"At alpha 0 the samples are {'identical' if is_reversible else 'not identical'} to the base model's.",
    ]
    columns = ["model", "style B", "shape", "copies", "diversity", "parameters", "time, s"]
    style, shape, copies, _ = (estimate.value for estimate in scores["default adapter"])
    headline = {"style_accuracy": style, "shape_accuracy": shape, "near_copies": copies}
    tables = [classifier_table, common.Table("Style and shape", columns, cells, notes)]
    return common.Report(tables, headline, ["The columns of samples.png alternate between circle and square."])


if __name__ == "__main__":
    common.run_script("12a_image_style", run_experiment)
