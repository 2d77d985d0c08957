"""Slice a causal model's rows, and judge that against the whole rows on one device."""

import copy
import dataclasses
import warnings

import torch

from pipehelper import Pipeline
from pipehelper.batch import tensors
from tests.breadth.trial import TOLERANCE, Verdict, differences
from tests.support import gradients

SLICES, LENGTH = 4, 47  # longer than the row that is checked

# Windows and thresholds begin to matter after the checked row ends, and before the long rows do.
LATE_LIMITS = {
    r"(sliding|keep|attention)_window(_size)?|window_size|local_attention|attention_chunk_size|rel_extent"
    r"|.*floor(_scale)?|index_topk|original_max_position_embeddings": lambda x: 32 if type(x) is int else x
}


@dataclasses.dataclass
class Slicing:
    """`sliced` names the cases that ran in slices, and `causes` has what was said about the others."""

    verdict: Verdict
    detail: str = ""
    sliced: list[str] = dataclasses.field(default_factory=list)
    causes: list[str] = dataclasses.field(default_factory=list)


def cases(padding):
    ids, columns = torch.randint(5, 20, (2, LENGTH)), torch.arange(LENGTH)
    mask = torch.stack([columns >= 14, columns < 30])
    padded = {"input_ids": ids.masked_fill(~mask, padding), "attention_mask": mask.long()}
    positions = torch.cat([torch.arange(5), torch.arange(6), torch.arange(LENGTH - 11)])[None]
    return {
        "one row": {"input_ids": ids[:1], "labels": ids[:1]},
        "padded": padded | {"labels": ids.masked_fill(~mask | (columns < 16), -100)},
        "packed": {"input_ids": ids[:1], "labels": ids[:1], "position_ids": positions, "use_cache": False},
        "prompt": {"input_ids": ids[:1], "attention_mask": torch.ones_like(ids[:1])},
    }


def sliced_trial(model, devices):
    """A case that the plain model cannot run is left out."""
    reference, faults, sliced, ran = copy.deepcopy(model), [], [], False
    with warnings.catch_warnings(action="ignore"), Pipeline(model, devices, slices=SLICES, chunks=1) as pipe:
        for name, batch in cases(model.config.get_text_config().pad_token_id).items():
            run, compare = (_generate, _compare_generations) if name == "prompt" else (_train, _compare_steps)
            try:
                expected, ran = run(reference, reference, batch), True
            except Exception:
                continue
            with pipe.profile() as profile:
                faults += [f"{name}: {fault}" for fault in compare(run(pipe, model, batch), expected)]
            sliced += [name] * any(span.turn.chunk for span in profile.timeline.spans)
        causes = [text.partition("little. ")[2].rpartition(" Pass")[0] or text for text in pipe.fallbacks]
    verdict = Verdict.WRONG if faults else Verdict.MATCHES if ran else Verdict.LEFT_OUT
    return Slicing(verdict, "; ".join(faults[:3]), sliced, causes)


def _train(runner, model, batch):
    model.zero_grad()
    if runner is model:
        (loss := model(**copy.deepcopy(batch)).loss).backward()
    else:
        loss = runner.forward_backward(copy.deepcopy(batch)).loss
    return loss.detach().cpu(), gradients(model)


def _compare_steps(found, expected):
    return differences(*found, *expected)


def _generate(runner, model, batch):
    model.eval()
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "use_cache": True}
    output = runner.generate(**batch, min_new_tokens=2, max_new_tokens=2, **options)
    return [each.cpu().double() for each in tensors(output, caches=True)]


def _compare_generations(found, expected):
    if [each.shape for each in found] != [each.shape for each in expected]:
        return ["the outputs or the cache have other shapes"]
    pairs = [(a.nan_to_num(0, 0, 0), b.nan_to_num(0, 0, 0)) for a, b in zip(found, expected, strict=True)]
    return [f"tensor {i} differs" for i, (a, b) in enumerate(pairs) if (a - b).norm() > TOLERANCE * b.norm()]
