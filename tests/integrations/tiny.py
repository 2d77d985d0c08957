"""Tiny random models of transformers, without dropout unless it is asked for, and batches for them."""

import threading
from contextlib import contextmanager

import tokenizers
import torch
import transformers as hf

VOCABULARY, PAD, END = 40, 0, 1
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "eos_token_id": END, "bos_token_id": 2}
SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2}
WORDS = [f"w{number}" for number in range(VOCABULARY - 3)]


def tokenizer(**options):
    vocabulary = {word: index for index, word in enumerate(["<pad>", "<eos>", "<unk>", *WORDS])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<eos>", **options)


def llama(cls=hf.LlamaForCausalLM, **options):
    sizes = {**SIZES, "num_key_value_heads": 1, "initializer_range": 0.2}
    return cls(cls.config_class(**{**TOKENS, **sizes, **options}))


def gpt2(dropout=0.0):
    drops = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    sizes = {"n_embd": 16, "n_layer": 4, "n_head": 2, "n_positions": 64, "initializer_range": 0.2}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**TOKENS, **sizes, **drops))


def bert(cls=hf.BertForSequenceClassification, **options):
    drops = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return cls(hf.BertConfig(vocab_size=VOCABULARY, initializer_range=0.2, **SIZES, **drops, **options))


def t5(**options):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 4, "num_heads": 2}
    config = hf.T5Config(**TOKENS, **sizes, dropout_rate=0.0, decoder_start_token_id=PAD, **options)
    return hf.T5ForConditionalGeneration(config)


def whisper():
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 32}
    config = hf.WhisperConfig(
        **TOKENS,
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
        d_model=16,
        num_mel_bins=8,
        max_source_positions=6,
        max_target_positions=32,
        decoder_start_token_id=2,
        begin_suppress_tokens=None,
        init_std=0.5,
    )
    return hf.WhisperForConditionalGeneration(config)


def prompts(rows=5, length=6):
    """Of unequal lengths, padded on the left."""
    mask = torch.arange(length) >= torch.arange(rows)[:, None] % (length - 1)
    return {"input_ids": torch.randint(3, VOCABULARY, (rows, length)) * mask, "attention_mask": mask.long()}


def texts(rows=7, length=6):
    """Of unequal lengths, padded on the right, with labels."""
    batch = {name: tensor.flip(1) for name, tensor in prompts(rows, length).items()}
    return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def own_loss(model, batch):
    return model(**batch).loss


def overlap_check(layers):
    """Return a context manager that fails unless two chunks are in different stages at once.

    In its block, the first layer's second call and the last layer's first call wait for each other. Call this
    before a warm-up step, because the first step after the model changes sends one chunk ahead alone.
    """
    first, last = layers[0].mlp, layers[-1].mlp
    barrier, calls_left, met = threading.Barrier(2, timeout=20), {}, []

    def meet(module, args):
        if module in calls_left:
            calls_left[module] -= 1
            if calls_left[module] == 0:
                met.append(barrier.wait())

    @contextmanager
    def overlapping():
        calls_left.update({first: 2, last: 1})
        yield
        assert sorted(met) == [0, 1]
        met.clear()

    for module in (first, last):
        module.register_forward_pre_hook(meet)
    return overlapping
