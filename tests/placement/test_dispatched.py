import pytest
import torch
from accelerate import dispatch_model

from pipehelper.placement import make_plan, place, remove_dispatch_hooks
from tests.placement.models import llama, stack, where


def dispatched(first, second, **changes):
    """As device_map="auto" leaves it: the tied head with the embedding, the rotary table at the end."""
    homes = {"model.embed_tokens": first, "model.layers.0": first, "lm_head": first}
    homes |= dict.fromkeys(
        [*(f"model.layers.{i}" for i in (1, 2, 3)), "model.norm", "model.rotary_emb"], second
    )
    return dispatch_model(llama(tie_word_embeddings=True), {**homes, **changes})


@pytest.mark.distinct_devices(2)
def test_the_placement_is_kept_even_after_the_hooks_are_gone(accelerators):
    first, second = accelerators[2:0:-1]
    model = dispatched(str(first), str(second))
    homes = {name: tensor.device for name, tensor in model.state_dict().items()}
    plan = make_plan(model)
    assert plan.dispatched and plan.devices == (first, second)
    assert [(stage.worker, len(stage.layers)) for stage in plan.stages] == [(0, 1), (1, 3), (0, 0)]
    remove_dispatch_hooks(model)
    place(model, plan)
    assert {name: tensor.device for name, tensor in model.state_dict().items()} == homes
    assert where(model)["model.rotary_emb.inv_freq"] == first
    assert not any({"forward", "_hf_hook", "to"} & vars(module).keys() for module in model.modules())
    assert make_plan(model, accelerators).stages == plan.stages


@pytest.mark.distinct_devices(2)
def test_wishes_that_would_move_it_are_refused(accelerators):
    model = dispatched(*map(str, accelerators[:2]))
    for options in ({"devices": accelerators[2:]}, {"balance": [2, 2]}):
        with pytest.raises(ValueError, match=f"stays on {accelerators[0]}, {accelerators[1]}"):
            make_plan(model, **options)


@pytest.mark.distinct_devices(2)
def test_a_layer_split_over_devices_is_refused(accelerators):
    first, second = map(str, accelerators[:2])
    model = dispatch_model(stack(2), {"0": first, "1.up": first, "1.down": second})
    with pytest.raises(ValueError, match=r"split 1 over.*no_split_module_classes=\['Block'\]"):
        make_plan(model)


@pytest.mark.parametrize("target", ["disk", "cpu"])
def test_offloaded_weights_are_refused(accelerators, tmp_path, target):
    model = dispatch_model(stack(2), {"0": str(accelerators[0]), "1": target}, offload_dir=tmp_path)
    with pytest.raises(ValueError, match=r"offloaded 1\.up to disk or to the CPU"):
        make_plan(model, accelerators)


def test_weights_of_other_quantisers_stay_but_cpu_workers_may_share_them(accelerators):
    model = stack(4)
    model.is_quantized, model.quantization_method = True, "hqq"
    assert make_plan(model, ["cpu"] * 2).balance == (2, 2)
    with pytest.raises(ValueError, match="stays on cpu"):
        make_plan(model, accelerators)
    model.to(accelerators[1])
    if len(set(accelerators)) > 1:
        with pytest.raises(ValueError, match="To use several devices, load it onto them"):
            make_plan(model, accelerators)
        with pytest.warns(UserWarning, match=f"stays on {accelerators[1]}"):
            assert make_plan(model).devices == (accelerators[1],)


def test_what_a_layer_adds_to_its_state_dict_on_the_host_is_no_device(accelerators):
    model = dispatched(*map(str, accelerators[:2]))
    model.register_state_dict_post_hook(lambda _, entries, *rest: entries.update(format=torch.tensor(0)))
    assert set(make_plan(model, accelerators[:2]).devices) == set(accelerators[:2])
