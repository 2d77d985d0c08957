"""examples/diffusion_lora.py, on a tiny Flux pipeline made here."""

import io
import unicodedata

import diffusers
import pytest
import torch
import transformers as hf
from PIL import ExifTags, Image

from examples import diffusion_lora
from tests.integrations import tiny, tiny_diffusers

CAPTION = "un café w1 w2"


def as_file(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def save_pipeline(folder):
    width, pipeline = tiny_diffusers.TEXT, tiny_diffusers.flux_pipeline(tiny_diffusers.flux())
    t5 = hf.T5Config(vocab_size=tiny.VOCABULARY, d_model=width, d_kv=4, d_ff=8, num_layers=1, num_heads=1)
    pipeline.register_modules(
        text_encoder=hf.CLIPTextModel(hf.CLIPTextConfig(**tiny.TOKENS, **tiny.SIZES)),
        text_encoder_2=hf.T5EncoderModel(t5),
        tokenizer=tiny.tokenizer(model_max_length=8),
        tokenizer_2=tiny.tokenizer(),
    )
    pipeline.save_pretrained(folder)


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for name, angle in (("a", 0), ("b", 90)):
        Image.linear_gradient("L").rotate(angle).resize((24, 16)).save(folder / f"{name}.png")
        (folder / f"{name}.txt").write_text(CAPTION, "utf-8")
    return folder


@pytest.mark.filterwarnings("error::UserWarning")
def test_it_saves_an_adapter_that_diffusers_loads(tmp_path, photos):
    save_pipeline(model := tmp_path / "model")
    options = f"--model {model} --output {tmp_path} --devices cpu,cpu --size 16 --steps 2 --learning-rate 0.1"
    assert (
        len(diffusion_lora.main([str(photos), *options.split(), "--chunks", "2", "--batch-size", "2"])) == 2
    )
    pipeline = tiny_diffusers.flux_pipeline(
        diffusers.AutoModel.from_pretrained(str(model), subfolder="transformer")
    )
    inputs = tiny_diffusers.flux_inputs(1)
    before = pipeline.transformer(**inputs).sample
    pipeline.load_lora_weights(tmp_path, weight_name="pytorch_lora_weights.safetensors")
    assert not torch.allclose(pipeline.transformer(**inputs).sample, before, atol=1e-3)


def test_it_lays_the_patches_out_as_the_pipeline_does():
    latents, given = torch.randn(2, 4, 4, 6), {}

    def model(**arguments):
        given.update(arguments)
        return diffusers.models.modeling_outputs.Transformer2DModelOutput(arguments["hidden_states"])

    model.config = tiny_diffusers.flux().config
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "lerp", lambda clean, noise, level: clean)
        diffusion_lora.flow_matching_loss(model, latents, torch.randn(2, 5, 16), torch.randn(2, 16))
    flux = diffusers.FluxPipeline
    assert torch.equal(given["hidden_states"], flux._pack_latents(latents, 2, 4, 4, 6))
    assert torch.equal(given["img_ids"], flux._prepare_latent_image_ids(2, 2, 3, "cpu", torch.long))


def test_files_as_people_save_them_read_as_clean_ones(photos):
    clean = diffusion_lora.read_folder(photos, 16)
    (photos / "a.txt").unlink()
    (photos / "a.TXT").write_bytes(unicodedata.normalize("NFD", "un café\r\nw1  w2\r\n").encode("utf-8-sig"))
    (photos / "b.txt").write_text(CAPTION, "utf-16")
    (photos / "._a.png").write_bytes(b"left by macOS")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # a camera that was held upright
    with Image.open(photos / "b.png") as image:
        sideways = image.rotate(90, expand=True).convert("RGBA")
    (photos / "b.png").write_bytes(as_file(sideways, exif=exif))
    assert diffusion_lora.read_folder(photos, 16) == clean


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.txt", CAPTION.encode("utf-16-le"), "a.txt is not UTF-8"),
        ("a.txt", CAPTION.encode("cp1252"), "a.txt is not UTF-8"),
        ("a.txt", b" \n", "a.txt is empty"),
        ("a.png", b"<html>", "Cannot read .*a.png"),
        ("a.png", as_file(Image.new("I;16", (4, 4))), "more than 8 bits"),
        ("c.jpg", b"", "c.jpg has no caption"),
        ("c.txt", b"a caption", "c.txt has no JPEG"),
        ("model_index.json", b'{"_class_name": "WanPipeline"}', "is a WanPipeline"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named(photos, name, contents, message):
    (photos / name).write_bytes(contents)
    with pytest.raises(SystemExit, match=message):
        diffusion_lora.main([str(photos), "--model", str(photos), "--output", str(photos / "out")])
