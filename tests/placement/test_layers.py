"""Which modules count as layers, and where the others go."""

import pytest
import torch
import transformers
from torch import nn

from pipehelper.placement import make_plan
from tests.placement.models import Block, Language, layer_names, llama, stack, t5
from tests.support import assert_trains_like_unsplit, pairs

TWO, FOUR = ["cpu"] * 2, ["cpu"] * 4


def holding(**modules):
    model = Block()
    for name, module in modules.items():
        setattr(model, name, module)
    return model


def test_outer_modules_follow_the_code_not_the_registration():
    first, last = make_plan(Language(), TWO).stages
    assert (first.others, first.tensors) == (("embed",), ("offset",))
    assert (last.others, last.tensors) == (("norm", "head"), ("scale",))


def test_llamas_rotary_table_goes_first_and_opts_norm_last():
    assert make_plan(llama(), TWO).stages[0].others == ("model.embed_tokens", "model.rotary_emb")
    config = transformers.OPTConfig(hidden_size=8, ffn_dim=8, num_attention_heads=2, vocab_size=8)
    last = make_plan(transformers.OPTForCausalLM(config), TWO).stages[-1]
    assert last.others == ("model.decoder.final_layer_norm", "lm_head")


def test_encoder_and_decoder_keep_their_own_outer_modules():
    encoder, decoder = make_plan(t5(), TWO, balance=[2, 2]).stages
    assert encoder.others == ("shared", "encoder.embed_tokens", "encoder.final_layer_norm")
    assert decoder.layers == ("decoder.block.0", "decoder.block.1")
    assert decoder.others == ("decoder.embed_tokens", "decoder.final_layer_norm", "lm_head")


def test_a_forward_that_reaches_through_a_dict_and_a_parent_class():
    class Base(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.ModuleDict({"norm": nn.LayerNorm(8), "h": stack(4), "embed": nn.Embedding(8, 8)})

        @torch.no_grad()
        def forward(self, tokens):
            return self.body.norm(self.body.h(self.body.embed(tokens)))

    class Derived(Base):
        def forward(self, tokens):
            return super().forward(tokens)

    assert [stage.others for stage in make_plan(Derived(), TWO).stages] == [("body.embed",), ("body.norm",)]


def test_without_source_the_compiled_names_serve():
    namespace = {}
    exec("def forward(self, x):\n x = self.embed(x)\n x = self.blocks(x)\n return self.head(x)", namespace)
    model = type("Typed", (Language,), {"forward": namespace["forward"]})()
    assert [stage.others[0] for stage in make_plan(model, TWO).stages] == ["embed", "head"]


def test_an_example_corrects_the_guess():
    class Backwards(Language):
        def forward(self, tokens):
            x = self.get_submodule("embed")(tokens)
            for block in reversed(self.blocks):
                x = block(x)
            return self.get_submodule("head")(x)

    plan = make_plan(Backwards(), TWO, example=torch.zeros(2, 4, dtype=torch.long))
    assert layer_names(plan) == [f"blocks.{index}" for index in (3, 2, 1, 0)]
    assert "embed" in plan.stages[0].others and "head" in plan.stages[1].others


def test_small_lists_and_lists_of_heads_are_not_layers():
    model = holding(
        stem=nn.Sequential(nn.Linear(8, 8), nn.ReLU()), body=stack(8), heads=nn.ModuleList(stack(8))
    )
    assert layer_names(make_plan(model, FOUR)) == [f"body.{index}" for index in range(8)]


def test_experts_are_never_taken_for_layers():
    model = nn.Sequential(*(holding(experts=nn.ModuleList(stack(8))) for _ in range(2)))
    plan = make_plan(model, FOUR)
    assert layer_names(plan) == ["0", "1"]
    assert [stage.worker for stage in plan.stages] == [0, 1]


def test_a_parametrization_is_no_list_of_layers():
    with pytest.raises(ValueError, match=r"has no nn\.ModuleList"):
        make_plan(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), TWO)


def test_nested_lists_open_only_where_needed():
    model = nn.Sequential(nn.Linear(8, 8), stack(6), nn.Linear(8, 8))
    assert layer_names(make_plan(model, TWO)) == ["0", *(f"1.{index}" for index in range(6)), "2"]
    assert layer_names(make_plan(model, TWO, balance=[2, 1])) == ["0", "1", "2"]
    assert make_plan(model, TWO, balance=[3, 5]).balance == (3, 5)
    assert layer_names(make_plan(nn.Sequential(stack(2), stack(2)), TWO)) == ["0", "1"]


def test_a_resnet_is_cut_by_work_not_by_parameters():
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16, 32, 64], depths=[2, 2, 2, 2], layer_type="basic"
    )
    model = transformers.ResNetForImageClassification(config)
    first, _ = make_plan(model, TWO).stages
    # By parameters it would reach into the last.
    assert first.layers[-1].startswith("resnet.encoder.stages.1")
    assert len(make_plan(model, ["cpu"] * 8).stages) == 8


def test_a_towers_strides_end_with_it():
    vision = nn.ModuleDict({"patches": nn.Conv2d(1, 1, 2, 16), "blocks": stack(4)})
    model = nn.ModuleDict({"vision": vision, "text": nn.ModuleDict({"blocks": stack(4)})})
    assert make_plan(model, FOUR).balance == (2, 2, 2, 2)


def test_a_u_net_is_taken_to_shrink_as_much_as_it_grows():
    class UNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.down = nn.ModuleList(nn.Conv2d(8, 8, 3, padding=1) for _ in range(4))
            self.grow = nn.ModuleList(nn.ConvTranspose2d(8, 8, 2, 2, groups=8) for _ in range(4))
            self.up = nn.ModuleList(nn.Conv2d(8, 8, 3, padding=1) for _ in range(4))

        def forward(self, x):
            for block in self.down:
                x = nn.functional.max_pool2d(block(x), 2)
            for grow, block in zip(self.grow, self.up, strict=True):
                x = block(grow(x))
            return x

    plan = make_plan(UNet(), TWO)
    assert "down.1" in plan.stages[0].layers and "up.2" in plan.stages[1].layers
    assert plan.costs.forward[0] == pytest.approx(plan.costs.forward[1], rel=0.2)
    assert all(
        f"grow.{name[-1]}" in stage.others for stage in plan.stages for name in stage.layers if "up" in name
    )


def test_entries_that_are_never_called_are_opened():
    twos = [nn.ModuleList([Block(), None, Block()]), nn.ModuleDict({"a": Block(), "b": Block()})]
    plan = make_plan(holding(layers=nn.ModuleList(twos)), TWO)
    assert layer_names(plan) == ["layers.0.0", "layers.0.2", "layers.1.a", "layers.1.b"]


def test_a_compiled_layer_is_one_layer():
    model = nn.Sequential(torch.compile(Block(), backend="eager"), Block())
    assert layer_names(make_plan(model, TWO)) == ["0", "1"]


def test_a_module_listed_twice_has_both_places_and_one_weight():
    block = Block()
    plan = make_plan(nn.Sequential(block, Block(), block), TWO, balance=[2, 1])
    assert layer_names(plan) == ["0", "1", "2"]
    assert plan.memory[1].optimizer == 0


def test_lists_walked_together_stay_together():
    class Zipped(nn.Module):
        def __init__(self):
            super().__init__()
            self.norms = nn.ModuleList(nn.LayerNorm(8) for _ in range(4))
            self.mixers, self.blocks = nn.ModuleList(stack(4)), nn.ModuleList(Block(8, 16) for _ in range(4))

        def forward(self, x):
            for norm, mixer, block in zip(self.norms, self.mixers, self.blocks, strict=True):
                x = block(mixer(norm(x)))
            return x

    first, last = make_plan(Zipped(), TWO).stages
    assert (first.layers, last.layers) == (("blocks.0", "blocks.1"), ("blocks.2", "blocks.3"))
    assert sorted(last.others) == ["mixers.2", "mixers.3", "norms.2", "norms.3"]


def test_lists_walked_in_turn_are_both_layers():
    class Hourglass(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.middle, self.down = nn.ModuleList(stack(2)), Block(), nn.ModuleList(stack(2))

        def forward(self, x):
            skips = [x := block(x) for block in self.down]
            x = self.middle(x)
            for block in self.up:
                x = block(x + skips.pop())
            return x

    assert layer_names(make_plan(Hourglass(), TWO)) == ["down.0", "down.1", "up.0", "up.1"]


def test_layers_may_be_given_by_name_or_as_modules():
    model = t5()
    for layers in ("decoder.block", model.decoder.block, [model.decoder.block]):
        assert layer_names(make_plan(model, TWO, layers=layers)) == ["decoder.block.0", "decoder.block.1"]
    assert len(layer_names(make_plan(model, TWO, layers=["decoder.block", model.encoder.block]))) == 4
    assert layer_names(make_plan(Block(), TWO, layers=["down", "up"])) == ["up", "down"]


def test_recompute():
    model = Language(layers=5)

    def chosen(recompute):
        return sorted(int(name[-1]) for name in make_plan(model, TWO, recompute=recompute).recomputed)

    assert chosen(False) == []
    assert chosen(True) == chosen(1) == chosen(model.blocks) == [0, 1, 2, 3, 4]
    assert chosen(2) == [0, 2, 4]
    assert chosen([-1, "blocks.1", model.blocks[2]]) == [1, 2, 4]


def test_two_lists_of_layers_that_are_walked_together_alternate():
    class Level(nn.Module):
        def __init__(self):
            super().__init__()
            self.second, self.first = nn.ModuleList(stack(2)), nn.ModuleList(stack(2))

        def forward(self, x):
            for one, other in zip(self.first, self.second, strict=True):
                x = other(one(x))
            return x

    plan = make_plan(nn.Sequential(Level()), FOUR)
    assert layer_names(plan) == ["0.first.0", "0.second.0", "0.first.1", "0.second.1"]


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8))

    def forward(self, x):
        return x + self.mlp(x)


class Unlisted(nn.Module):
    """Its blocks are attributes, and have lists of their own, as has its small head."""

    def __init__(self, names):
        super().__init__()
        self.names = names
        for name in names:
            setattr(self, name, Residual())
        self.head = nn.Sequential(nn.Linear(8, 2), nn.GELU(), nn.Linear(2, 2))

    def forward(self, x):
        for name in self.names:
            x = getattr(self, name)(x)
        return self.head(x)


@pytest.mark.parametrize(
    "names", [["block1", "block2", "block3", "block4"], ["low", "middle", "high", "top"]]
)
def test_blocks_that_are_attributes_are_layers(names, devices):
    pipe = assert_trains_like_unsplit(Unlisted(names), devices, pairs(), lambda m, c: m(c[0]).square().mean())
    assert [stage.layers for stage in pipe.plan.stages] == [(name,) for name in names]


def test_a_named_dict_that_the_forward_walks_holds_layers():
    class Named(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleDict({name: Block() for name in ("low", "middle", "high")})

    class Walked(Named):
        def forward(self, x):
            for block in self.blocks.values():
                x = block(x)
            return x

    class Picked(Named):
        def forward(self, x, name):
            return self.blocks[name](x)

    assert layer_names(make_plan(Walked(), TWO)) == ["blocks.low", "blocks.middle", "blocks.high"]
    with pytest.raises(ValueError, match=r"no nn\.ModuleList"):
        make_plan(Picked(), TWO)


def test_a_wrapper_is_opened_however_heavy_its_embedding_and_head():
    inner = holding(embed=nn.Embedding(5000, 8), blocks=stack(4), head=nn.Linear(8, 500))
    plan = make_plan(nn.Sequential(inner, nn.Identity()), FOUR)
    assert layer_names(plan) == [*(f"0.blocks.{index}" for index in range(4)), "1"]


def test_numbered_blocks_in_a_dict_are_layers_and_named_ones_are_not():
    def holder(keys):
        blocks = nn.ModuleDict({key: nn.TransformerEncoderLayer(8, 2, 16) for key in keys})
        return nn.ModuleDict({"blocks": blocks})

    assert layer_names(make_plan(holder("0123"), ["cpu"] * 2)) == [f"blocks.{key}" for key in "0123"]
    with pytest.raises(ValueError, match=r"no nn\.ModuleList"):
        make_plan(holder(["english", "french"]), ["cpu"] * 2)
