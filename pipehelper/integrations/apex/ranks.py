"""Which stage the present code belongs to, in the words of apex's `parallel_state`."""

from __future__ import annotations

import dataclasses

from pipehelper._numbers import whole_number
from pipehelper.integrations.apex import state


def get_tensor_model_parallel_world_size() -> int:
    """Always 1, because no layer is divided between devices."""
    return 1


def get_tensor_model_parallel_rank() -> int:
    """Always 0, because no layer is divided between devices."""
    return 0


def get_pipeline_model_parallel_world_size() -> int:
    """The number of devices in the pipeline."""
    return len(state.get_layout().devices)


def get_pipeline_model_parallel_rank() -> int:
    """The present stage's place among those devices."""
    return state.present_rank() or 0


def set_pipeline_model_parallel_rank(rank: int | None) -> None:
    """Make code outside the stages answer for this rank, or with None, for all of them again."""
    most = get_pipeline_model_parallel_world_size() - 1
    state.chosen_rank = None if rank is None else whole_number("rank", rank, least=0, most=most)


def get_virtual_pipeline_model_parallel_world_size() -> int | None:
    """The number of stages on each device, if it was given."""
    if (place := state.place.get()) is not None and place.stages > place.ranks:
        return place.stages // place.ranks
    return state.get_layout().virtual_size


def set_virtual_pipeline_model_parallel_world_size(size: int | None) -> None:
    """Replace the number of stages on each device that `initialize_model_parallel` was given."""
    size = None if size is None else whole_number("size", size, least=1)
    state.layout = dataclasses.replace(state.get_layout(), virtual_size=size)


def get_virtual_pipeline_model_parallel_rank() -> int | None:
    """The present stage's place among those of its device, if there are virtual stages."""
    if get_virtual_pipeline_model_parallel_world_size() is None:
        return None
    return state.present_virtual_rank() or 0


def set_virtual_pipeline_model_parallel_rank(rank: int | None) -> None:
    """Make code outside the stages answer for this stage of a device, or with None, for all of them again."""
    state.chosen_virtual_rank = None if rank is None else whole_number("rank", rank, least=0)


def get_pipeline_model_parallel_split_rank() -> int | None:
    """The rank at which the decoder starts, if it was given."""
    return state.get_layout().split_rank


def set_pipeline_model_parallel_split_rank(pipeline_model_parallel_split_rank: int | None) -> None:
    """Replace the rank at which the decoder starts. Call it before `build_model`, which checks it."""
    split = pipeline_model_parallel_split_rank
    split = None if split is None else whole_number("pipeline_model_parallel_split_rank", split, least=0)
    state.layout = dataclasses.replace(state.get_layout(), split_rank=split)


def is_pipeline_first_stage(ignore_virtual: bool = False) -> bool:
    """Whether this is the first stage, or with `ignore_virtual`, any stage of the first device."""
    return not state.present_rank() and (ignore_virtual or not state.present_virtual_rank())


def is_pipeline_last_stage(ignore_virtual: bool = False) -> bool:
    """Whether this is the last stage, or with `ignore_virtual`, any stage of the last device."""
    if (place := state.place.get()) is not None:
        return place.rank == place.ranks - 1 if ignore_virtual else place.is_last
    if state.chosen_rank is not None and state.chosen_rank < get_pipeline_model_parallel_world_size() - 1:
        return False
    if ignore_virtual or state.chosen_virtual_rank is None:
        return True
    return state.chosen_virtual_rank >= (get_virtual_pipeline_model_parallel_world_size() or 1) - 1


def is_pipeline_stage_before_split(rank: int | None = None) -> bool:
    """Whether a rank, by default the present one, runs the encoder."""
    split = state.get_layout().decoder_start
    return split is None or (get_pipeline_model_parallel_rank() if rank is None else rank) < split


def is_pipeline_stage_after_split(rank: int | None = None) -> bool:
    """Whether a rank, by default the present one, runs the decoder."""
    return state.get_layout().decoder_start is None or not is_pipeline_stage_before_split(rank)


def is_pipeline_stage_at_split() -> bool:
    """Whether the present rank runs the encoder and the next one the decoder. True if there is no split."""
    return is_pipeline_stage_before_split() and is_pipeline_stage_after_split(
        get_pipeline_model_parallel_rank() + 1
    )


def is_rank_in_embedding_group(ignore_virtual: bool = False) -> bool:
    """Whether this stage uses the token embedding: it is the first, the last, or a decoder's first."""
    at_an_end = is_pipeline_first_stage(ignore_virtual) or is_pipeline_last_stage(ignore_virtual)
    return at_an_end or get_pipeline_model_parallel_rank() == state.get_layout().decoder_start


def is_rank_in_position_embedding_group() -> bool:
    """Whether this rank embeds positions: it is the first, or a decoder's first."""
    return get_pipeline_model_parallel_rank() in (0, state.get_layout().decoder_start)


def is_rank_in_encoder_relative_position_embedding_group() -> bool:
    """Whether this rank is one of the encoder's. Without a split, only the first rank is."""
    split = state.get_layout().decoder_start
    return get_pipeline_model_parallel_rank() == 0 if split is None else is_pipeline_stage_before_split()


def is_rank_in_decoder_relative_position_embedding_group() -> bool:
    """Whether this rank is one of the decoder's. Without a split, only the first rank is."""
    split = state.get_layout().decoder_start
    return get_pipeline_model_parallel_rank() == 0 if split is None else is_pipeline_stage_after_split()
