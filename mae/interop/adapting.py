"""Load weights into a model of another image size, other bands or another task, and say what that took."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from mae.config.schema import Config, DataConfig
from mae.data.bands import are_other_bands, canonical, true_colour
from mae.interop.weights import Weights
from mae.models.position import resampled


def adapt(model: nn.Module, config: Config, weights: Weights) -> list[str]:
    old, notes = weights.config, []
    has_same_head = (config.data.classes, config.probe.rates) == (old.data.classes, old.probe.rates)
    parts = {"encoder"}
    if weights.has_decoder and config.task == "pretrain" and config.objective.name == old.objective.name:
        parts.add("decoder")
    elif config.task == old.task != "pretrain" and has_same_head:
        parts |= {name.partition(".")[0] for name in weights.tensors}
    if config.task == "pretrain" and config.objective.summary:
        if old.objective.summary and (config.data.predicted_bands, config.pool) == (old.data.predicted_bands, old.pool):
            parts.add("summary")
        else:
            notes.append("The summary's head starts at zero.")
    tensors = {name: tensor for name, tensor in weights.tensors.items() if name.partition(".")[0] in parts}

    if config.grid != old.grid:
        for name in tensors.keys() & {"encoder.pos_embed", "decoder.pos_embed"}:
            tensors[name] = resampled(tensors[name], old.grid, config.grid)
        notes.append("Resampled the positions from {}×{} patches to {}×{}.".format(*old.grid, *config.grid))

    mix, note = _band_mix(old.data, old.data.bands or (), config.data, config.data.bands or ())
    if note:
        kernel = tensors["encoder.patch_embed.weight"].unflatten(1, (-1, len(mix)))
        tensors["encoder.patch_embed.weight"] = (kernel @ mix * len(mix) / mix.shape[1]).flatten(1)  # the same total
        notes.append(f"Adapted the patch embedding: {note}")
    if "decoder" in parts:
        mix, note = _band_mix(old.data, old.data.predicted_bands, config.data, config.data.predicted_bands)
        for name in ("decoder.head.weight", "decoder.head.bias") if note else ():
            by_band = tensors[name].unflatten(0, (-1, len(mix)))  # [pixels, bands, ...]
            tensors[name] = torch.einsum("pb...,bn->pn...", by_band, mix).flatten(0, 1)
        notes += [f"Adapted the decoder's output: {note}"] * bool(note)
        if config.objective.norm_pix != old.objective.norm_pix:
            notes.append(f"The decoder learned with objective.norm_pix={old.objective.norm_pix}, so it must adjust.")
    elif config.task == "pretrain":
        notes.append(f"These weights have no {config.objective.name} decoder, so it starts at random.")
    elif old.task != "pretrain":
        notes.append(
            "Their head is kept." if len(parts) > 1 else "Their head is for another task, so a new one starts."
        )
    if (config.data.mean, config.data.std) != (old.data.mean, old.data.std):
        notes.append("Using other statistics than these weights were trained with.")

    model.load_state_dict(tensors, strict=False)
    return notes


def _band_mix(
    old: DataConfig, old_bands: Sequence[int | str], new: DataConfig, new_bands: Sequence[int | str]
) -> tuple[Tensor, str]:
    """[old, new]: a band that the weights know keeps its own, and any other starts from their mean."""
    mix, known = torch.full((len(old_bands), len(new_bands)), 1 / len(old_bands)), []
    for column, band in enumerate(new_bands):
        if (row := _counterpart(old, old_bands, new, band)) is not None:
            mix[:, column] = torch.eye(len(old_bands))[row]
            known.append(new.band_name(band))
    if mix.shape[0] == mix.shape[1] and torch.equal(mix, torch.eye(len(mix))):
        return mix, ""
    kept = f"{', '.join(known)} keep their own weights, and any others start" if known else "all start"
    return mix, f"from {len(old_bands)} bands to {len(new_bands)}; {kept} from the mean."


def _counterpart(old: DataConfig, old_bands: Sequence[int | str], new: DataConfig, band: int | str) -> int | None:
    """A band is known by its name; else by its colour; else, if nothing says otherwise, by its place in the files."""
    clues: list[Callable[[DataConfig, int | str], object]] = [_name, _colour]
    if old.file_bands == new.file_bands and not are_other_bands(old.band_names, new.band_names):
        clues.append(lambda _, number: number)
    for clue in clues:
        earlier = [clue(old, each) for each in old_bands]
        if clue(new, band) is not None and clue(new, band) in earlier:
            return earlier.index(clue(new, band))
    return None


def _name(config: DataConfig, band: int | str) -> str | None:
    return canonical(config.band_name(band)) if config.band_names else None


def _colour(config: DataConfig, band: int | str) -> int | None:
    colours = true_colour(config.file_bands or 0, config.band_names) or ()
    return colours.index(int(band)) if band in colours else None
