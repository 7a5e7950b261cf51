"""Models of diffusers and timm are judged on their own outputs, and pipelines come out whole."""

import json
import shutil
import string

import diffusers
import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import save_file

import anyquant as aq
from anyquant_plugins.models.checkpoint.sources.language_model import load_model
from anyquant_plugins.models.checkpoint.sources.opening import open_checkpoint
from anyquant_plugins.models.data.corpus import read_corpus
from damage import command

pytestmark = [pytest.mark.needs("torch", "transformers", "diffusers"), pytest.mark.slow]

SMALL = {"block_out_channels": [32], "layers_per_block": 1, "norm_num_groups": 4, "sample_size": 8}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A text-to-image pipeline in float16, as most are published."""
    torch.manual_seed(0)
    letters = [letter + end for letter in string.ascii_lowercase for end in ("", "</w>")]
    vocabulary = {x: n for n, x in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])}
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    ends = {"bos_token_id": 0, "eos_token_id": 1}
    text = hf.CLIPTextConfig(vocab_size=len(vocabulary), num_hidden_layers=1, **sizes, **ends)
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["UpBlock2D"]}
    pipeline = diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(**SMALL),
        text_encoder=hf.CLIPTextModel(text).half(),
        tokenizer=hf.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=12),
        unet=diffusers.UNet2DConditionModel(**SMALL, **blocks, cross_attention_dim=32),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    folder = tmp_path_factory.mktemp("private") / "pipeline"
    pipeline.register_to_config(_name_or_path=str(folder))
    pipeline.vae.register_to_config(_name_or_path=str(folder))
    pipeline.to(torch.float16).save_pretrained(folder)
    (folder / "LICENSE.md").write_text("Use it freely.")
    for name in (".env", "notes.json", "vae/notes.json", "all-in-one.safetensors"):
        (folder / name).write_text("secret")
    return folder


@pytest.fixture
def images(tmp_path):
    (folder := tmp_path / "images").mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 255, (24, 8, 8, 3))):
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number:02}.png")
    return folder


@pytest.fixture
def prompts(tmp_path):
    (path := tmp_path / "prompts.txt").write_text("".join(f"a {x}\n\n" for x in "abcdefghijklmnop"))
    return path


def picture(pipeline):
    generator = torch.Generator().manual_seed(0)
    return pipeline("a cat", num_inference_steps=2, generator=generator, output_type="np").images


def loaded(report, name):
    exec(report.loading_code, names := {})
    return names[name]


def files_in(folder):
    return {x.relative_to(folder).as_posix(): x for x in folder.rglob("*") if x.is_file()}


def test_the_printed_lines_load_a_pipeline_that_draws_the_same_images(source, tmp_path):
    report = aq.quantize_checkpoint(source, out := tmp_path / "it's out")
    original = diffusers.DiffusionPipeline.from_pretrained(source).to(torch.float32)
    assert 0 < np.abs(picture(loaded(report, "pipeline")) - picture(original)).mean() < 0.02
    assert {layer.name.partition("/")[0] for layer in report.layers} == {"text_encoder", "unet"}

    files, vae = files_in(out), "vae/diffusion_pytorch_model.safetensors"
    assert files[vae].read_bytes() == (source / vae).read_bytes()
    assert "LICENSE.md" in files
    for path in files.values():
        assert b"secret" not in path.read_bytes()
        assert source.parent.name.encode() not in path.read_bytes()
    weights = [path for name, path in files.items() if name.endswith(".safetensors")]
    assert report.output_bytes == sum(path.stat().st_size for path in weights)
    assert [path.name for path in tmp_path.iterdir()] == [out.name]


def test_a_pipeline_is_replaced_only_by_force_and_leaves_no_stale_file(source, tmp_path):
    aq.quantize_checkpoint(source, out := tmp_path / "out")
    (out / "mine.txt").write_text("mine")
    with pytest.raises(aq.OutputExistsError, match="--force"):
        aq.quantize_checkpoint(source, out)
    report = aq.quantize_checkpoint(source, out, "int4-g32", ignore="text_encoder", force=True)
    assert {layer.name.partition("/")[0] for layer in report.layers} == {"unet"}
    assert files_in(out / "text_encoder").keys() == files_in(source / "text_encoder").keys()
    assert (out / "mine.txt").read_text() == "mine"
    assert np.isfinite(picture(loaded(report, "pipeline"))).all()


def test_a_dry_run_and_a_failed_run_leave_nothing(source, tmp_path):
    preview = aq.quantize_checkpoint(source, tmp_path / "out", dry_run=True)
    assert preview.layers
    assert not preview.problems
    broken = shutil.copytree(source, tmp_path / "broken")
    (broken / "unet/diffusion_pytorch_model.safetensors").write_bytes(b"cut")
    with pytest.raises(aq.FileFormatError, match="unet"):
        aq.quantize_checkpoint(broken, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [broken]


def test_an_interrupted_run_is_finished_by_repeating_it(source, tmp_path):
    def interrupt(name, done, total):
        if name.startswith("up_blocks"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        aq.quantize_checkpoint(source, out := tmp_path / "out", progress=interrupt)
    assert not out.exists()
    aq.quantize_checkpoint(source, out)
    assert (out / "model_index.json").exists()
    assert list(tmp_path.iterdir()) == [out]


@pytest.mark.parametrize(
    ("output", "options", "message"),
    [
        ("out.safetensors", {}, "written as a folder"),
        ("out", {"format": "compressed-tensors"}, "in the anyquant format"),
        ("out", {"size": "1MB"}, "--size does not apply to a whole pipeline"),
        ("out", {"activations": "int8-row"}, "--activations does not apply"),
        ("out", {"ignore": "*.attn1.*"}, "--ignore takes one of .*unet"),
    ],
)
def test_options_for_one_model_are_refused(output, options, message, source, tmp_path):
    with pytest.raises(aq.OptionError, match=message):
        aq.quantize_checkpoint(source, tmp_path / output, **options)
    assert not list(tmp_path.iterdir())


def test_a_pipeline_is_calibrated_on_prompts(source, prompts, tmp_path):
    report = aq.quantize_checkpoint(source, tmp_path / "out", calibration=prompts, samples=2)
    assert report.method == "compensated"
    assert 0 < report.loss < 1e-3
    original = diffusers.DiffusionPipeline.from_pretrained(source).to(torch.float32)
    assert np.abs(picture(loaded(report, "pipeline")) - picture(original)).mean() < 0.02


def samples_and_outputs(folder, data):
    model = load_model(open_checkpoint(folder), None)
    samples = read_corpus(data).samples(model, 3, 512)
    return samples, [model.outputs(sample) for sample in samples]


@pytest.mark.parametrize("kind", ["vae", "unet", "unconditional"])
def test_a_streamed_model_computes_what_diffusers_does(kind, source, images, prompts, tmp_path):
    folder = source / kind
    if kind == "unconditional":
        blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
        diffusers.UNet2DModel(**SMALL, **blocks).save_pretrained(folder := tmp_path / kind)
    samples, outputs = samples_and_outputs(folder, prompts if kind == "unet" else images)
    name = json.loads((folder / "config.json").read_text())["_class_name"]
    original = getattr(diffusers, name).from_pretrained(folder).float()
    for sample, output in zip(samples, outputs, strict=True):
        torch.testing.assert_close(output, original(**sample)[0].flatten(1))
    if kind == "vae":
        expected = diffusers.image_processor.VaeImageProcessor().preprocess(
            Image.open(images / "00.png")
        )
        torch.testing.assert_close(samples[0]["sample"], expected)
    else:
        assert len({int(sample["timestep"]) for sample in samples}) == len(samples)


def test_a_vae_is_calibrated_and_evaluated_on_images(source, images, tmp_path):
    vae, out = source / "vae", tmp_path / "out"
    report = aq.quantize_checkpoint(vae, out, calibration=images, samples=2)
    assert all(layer.scheme.startswith("int8") for layer in report.layers)
    assert 0 < report.loss < 1e-2
    result = command("evaluate", vae, out, "--images", images, "--samples", 2, "--json")
    assert 0 < json.loads(result.stdout)["loss"] < 1e-2


def test_a_denoiser_without_its_pipeline_says_what_it_needs(source, images, prompts, tmp_path):
    alone = shutil.copytree(source / "unet", tmp_path / "alone")
    for data in (images, prompts):
        with pytest.raises(aq.CheckpointError, match=r"name the whole pipeline.* prompts"):
            aq.quantize_checkpoint(alone, tmp_path / "out", calibration=data, samples=2)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_timm_prepares_images_by_its_own_config(name, images, tmp_path):
    timm = pytest.importorskip("timm", reason="timm needs torchvision, which needs its own Torch")
    torch.manual_seed(0)
    original = timm.create_model(name).eval()
    (folder := tmp_path / "source").mkdir()
    save_file(original.state_dict(), folder / "model.safetensors")
    config = {"architecture": name, "pretrained_cfg": original.pretrained_cfg}
    (folder / "config.json").write_text(json.dumps(config))
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(original))
    pixels = transform(Image.open(images / "00.png"))[None]
    torch.testing.assert_close(samples_and_outputs(folder, images)[1][0], original(pixels))

    out = tmp_path / "out"
    report = aq.quantize_checkpoint(folder, out, max_loss=1e-5, calibration=images, samples=2)
    assert report.loss <= 1e-5
    with torch.no_grad():
        assert aq.error(original(pixels), loaded(report, "model")(pixels)).sqnr_db > 25
