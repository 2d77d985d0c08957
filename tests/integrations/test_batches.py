"""Packed documents, and rows with any number of images, against the unsplit model."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

from pipehelper import Pipeline
from pipehelper.batch import cut
from pipehelper.batch.custom import recognized
from pipehelper.check.trial import Trial
from tests.check.tools import assert_calls_match, assert_steps_match, checked
from tests.training.tools import assert_close

hf = pytest.importorskip("transformers")

from tests.integrations.tiny import SIZES, TOKENS, llama, own_loss  # noqa: E402

LENGTHS = 9, 2, 4, 1, 7, 3, 5, 6, 2, 8
IMAGE, VIDEO, START = 37, 38, 39
TEXT = {**TOKENS, **SIZES, "num_key_value_heads": 1, "initializer_range": 0.2, "use_cache": False}
TEXT |= {"num_hidden_layers": 2}
VISION = {**SIZES, "num_hidden_layers": 1, "image_size": 8, "patch_size": 4}


def documents(lengths=LENGTHS):
    return [{"input_ids": torch.randint(3, IMAGE, (length,)).tolist()} for length in lengths]


def flattened(lengths=LENGTHS, **options):
    return hf.DataCollatorWithFlattening(**options)(documents(lengths))


EVERYTHING = {"return_flash_attn_kwargs": True, "return_seq_idx": True}


@pytest.mark.parametrize("options", [EVERYTHING, {**EVERYTHING, "return_position_ids": False}, {}])
def test_each_chunk_is_what_the_collator_makes_of_its_documents(options):
    collate, samples = hf.DataCollatorWithFlattening(**options), documents()
    pieces = cut(recognized(collate(samples), llama(), checked=True), 3)
    assert pieces.rows == [4, 3, 3]  # which have 16, 15 and 16 tokens
    assert_close(pieces.chunks, [collate(samples[:4]), collate(samples[4:7]), collate(samples[7:])])


def test_documents_overlap_in_a_step(devices):
    batches = [flattened([4] * 8, **EVERYTHING), flattened(**EVERYTHING)]
    pipe = assert_steps_match(llama(use_cache=False), devices, batches, own_loss)
    assert pipe.forward_backward(batches[1]).weight == sum(LENGTHS) - len(LENGTHS)


def test_a_call_joins_its_tokens_and_is_not_taken_for_one_with_rows():
    packed = flattened([4] * 8)
    stacked = {key: value.view(8, 4) for key, value in packed.items()}
    model = llama(use_cache=False).double()  # in float32, rounding reaches the tolerance
    assert_calls_match(model, ["cpu"] * 2, [stacked, packed, flattened()])


def test_the_inner_models_call_is_cut_under_a_loss_that_needs_the_whole_row():
    def loss(model, batch):
        return model.model(**batch["inputs"]).last_hidden_state[0].std(0).sum()

    batch = {"inputs": flattened(**EVERYTHING)}
    assert_steps_match(llama(use_cache=False), ["cpu"] * 2, [batch], loss, fallback="calls of model inside")


def test_shifted_labels_and_other_entries_follow_their_tokens():
    def loss(model, batch):
        logits = model(input_ids=batch["input_ids"], position_ids=batch["position_ids"]).logits
        losses = functional.cross_entropy(logits[0], batch["shift_labels"][0], reduction="none")
        return losses[batch["keep"][0]].mean()

    batch = flattened()
    batch |= {"shift_labels": batch.pop("labels").roll(-1), "keep": batch["input_ids"] % 3 > 0}
    assert_steps_match(llama(use_cache=False), ["cpu"] * 2, [batch], loss)


def test_no_cut_loses_a_label():
    batch = flattened()
    batch["labels"][0, [11, 16]] = 5
    pieces = cut(recognized(batch, llama(), checked=True), 100)
    assert [chunk["labels"].numel() for chunk in pieces.chunks] == [9, 6, 8, 3, 5, 6, 2, 8]


def test_documents_that_see_each_other_stay_together():
    """With a cache, transformers makes one causal mask for the row."""
    model, cause = llama(use_cache=True), "use_cache=False"
    assert_steps_match(model, ["cpu"] * 2, [flattened()], own_loss, fallback=cause, overlap=False)


def test_a_row_stays_whole_without_a_check(monkeypatch):
    model, batch = llama(use_cache=True), flattened()
    expected = model(**batch).loss.detach()
    assert_close(
        checked(model, ["cpu"] * 2, check=False).forward_backward(batch).chunk_losses, expected[None]
    )

    def run_out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Trial, "reference", run_out_of_memory)
    with pytest.warns(UserWarning, match="no room"):
        assert_close(checked(model, ["cpu"] * 2).forward_backward(batch).chunk_losses, expected[None])


def test_a_row_stays_whole_if_its_longest_document_stretches_all_positions():
    model = llama(max_position_embeddings=8, rope_parameters={"rope_type": "dynamic", "factor": 2.0})
    assert recognized(long := flattened(), model, checked=True) is long
    assert recognized(short := flattened([3, 8]), model, checked=True) is not short


def test_rows_that_trl_has_packed_are_cut_without_a_check():
    collate = pytest.importorskip("trl.trainer.sft_trainer").DataCollatorForLanguageModeling(pad_token_id=0)
    packs = [3, 5], [8], [2, 2, 3], [4, 1]
    samples = [{**documents([sum(pack)])[0], "seq_lengths": pack} for pack in packs]
    assert_close(cut(collate(samples), 2, model=llama()).chunks[0], collate(samples[:2]))
    last = cut(collate(samples), 2, model=llama()).chunks[1]
    assert last["cu_seq_lens_q"].tolist() == [0, 2, 4, 7, 8, 12, 13, *[16] * 9]
    assert last["max_length_k"] == 4
    assert_steps_match(llama(use_cache=False), ["cpu"] * 2, [collate(samples)], own_loss, check=False)


def with_placeholders(rows, between=(3,)):
    """`rows` have the ids that stand for each of their images."""
    ids = torch.randint(3, IMAGE, (len(rows), 20))
    for row, images in zip(ids, rows, strict=True):
        tokens = [token for image in images for token in (*between, *image)]
        row[1 : 1 + len(tokens)] = torch.tensor(tokens)
    return {"input_ids": ids, "labels": ids.masked_fill(ids >= IMAGE, -100)}


def llava():
    text, vision = {"model_type": "llama", **TEXT}, {"model_type": "clip_vision_model", **VISION}
    config = hf.LlavaConfig(
        text_config=text, vision_config=vision, image_token_index=IMAGE, vision_feature_layer=-1
    )
    return hf.LlavaForConditionalGeneration(config)


def for_llava(counts, between=()):
    batch = with_placeholders([[[IMAGE] * 4] * count for count in counts], between)
    return {**batch, "pixel_values": torch.randn(sum(counts), 3, 8, 8)}


def gemma():
    text = {**TEXT, "head_dim": 8}
    config = hf.Gemma3Config(
        text_config=text, vision_config=VISION, image_token_index=IMAGE, mm_tokens_per_image=4
    )
    model = hf.Gemma3ForConditionalGeneration(config)
    nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.2)
    return model


def for_gemma(counts):
    batch = for_llava(counts, between=[START])
    return {**batch, "token_type_ids": (batch["input_ids"] == IMAGE).long()}


def qwen():
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 1e4}
    vision = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 16}
    ids = {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": START}
    text = {**TEXT, "rope_parameters": rope}
    config = hf.Qwen2_5_VLConfig(text_config=text, vision_config={**vision, "patch_size": 2}, **ids)
    return hf.Qwen2_5_VLForConditionalGeneration(config)


def for_qwen(counts):
    """Its images differ in height, and the last row also has a video."""
    heights = [[1 + (row + index) % 2 for index in range(count)] for row, count in enumerate(counts)]
    rows = [[[IMAGE] * 2 * height for height in row] for row in heights]
    rows[-1].append([VIDEO] * 2)
    batch = with_placeholders(rows, between=[START])
    grid = torch.tensor([[1, 2 * height, 4] for row in heights for height in row])
    return batch | {
        "attention_mask": (torch.arange(20) < 19 - torch.arange(len(rows))[:, None] % 2).long(),
        "mm_token_type_ids": (batch["input_ids"] == IMAGE) + 2 * (batch["input_ids"] == VIDEO),
        "pixel_values": torch.randn(int(grid.prod(1).sum()), 24),
        "image_grid_thw": grid,
        "pixel_values_videos": torch.randn(8, 24),
        "video_grid_thw": torch.tensor([[2, 2, 2]]),
        "second_per_grid_ts": [1.0],
    }


MODELS = {"llava": (llava, for_llava), "gemma": (gemma, for_gemma), "qwen": (qwen, for_qwen)}
COUNTS = [0, 0, 2, 1, 3, 0, 1, 1], [2, 1, 0, 1, 0, 0, 0, 0]


def placed(model):
    return {"layers": model.model.language_model.layers, "balance": [1, 1]}


@pytest.mark.parametrize(
    ("name", "check"), [("llava", False), ("gemma", False), ("qwen", False), ("qwen", True)]
)
def test_rows_train_with_their_own_images(devices, name, check):
    model, batches = MODELS[name][0](), list(map(MODELS[name][1], COUNTS))
    assert_steps_match(model, devices, batches, own_loss, check=check, **placed(model))


@pytest.mark.parametrize(("name", "check"), [("llava", True), ("gemma", True), ("qwen", False)])
def test_the_features_of_images_are_joined_from_the_chunks_that_have_some(name, check):
    model, calls = MODELS[name][0](), list(map(MODELS[name][1], [*COUNTS, [1] * 8]))
    with torch.no_grad():
        assert_calls_match(model, ["cpu"] * 2, calls, check=check, **placed(model))


def test_a_wrapped_models_nested_batch_is_cut_and_a_chunk_without_images_has_none():
    batch = for_qwen([1, 0, 2]) | {"position_ids": torch.arange(9 * 20).view(3, 3, 20)}
    chunks = [chunk["inputs"] for chunk in cut({"inputs": batch}, 3, model=nn.Sequential(qwen())).chunks]
    assert not {"pixel_values", "pixel_values_videos"} & set(chunks[1])
    assert [len(chunk.get("pixel_values", ())) for chunk in chunks] == [8, 0, 24]
    assert torch.equal(chunks[2]["position_ids"], batch["position_ids"][:, 2:])


def test_counts_that_do_not_add_up_are_left_to_the_usual_rules():
    cut_in_two = partial(cut, chunks=2, model=llava())
    batch = for_llava([2, 1, 0, 1])
    with pytest.raises(ValueError, match=r"batch\['pixel_values'\] has shape \[5, 3, 8, 8\]"):
        cut_in_two({**batch, "pixel_values": torch.randn(5, 3, 8, 8)})
    padded = torch.randn(4, 2, 3, 8, 8)  # as Idefics has them: two places in every row
    assert torch.equal(cut_in_two({**batch, "pixel_values": padded}).chunks[1]["pixel_values"], padded[2:])


def test_an_example_with_images_is_measured():
    model, batch = llava(), for_llava([2, 1, 0, 3])
    expected = copy.deepcopy(model)(**batch).loss.detach()
    with torch.no_grad():
        assert_close(
            Pipeline(model, ["cpu"] * 2, chunks=2, example=batch).forward_backward(batch).loss, expected
        )
