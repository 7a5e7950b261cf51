"""The damage that `anyquant quantize` does with no options, on real inputs to published models.

python benchmarks/defaults.py --text eval.txt --speech FOLDER [MODEL ...]

The text is any long prose. The speech is a folder of 16 kHz WAV files, such as
/usr/share/pocketsphinx/test/data from Debian's pocketsphinx-testdata. The photographs come with
scikit-image. It also needs the llm extra, and timm for DETR. The goal is a KL divergence of at most
0.03 or a cosine of at least 0.99, in at most 65% of the bytes that the model takes in 16 bits. The
exit status is 1 if a model misses it.
"""

import argparse
import sys
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers as hf
from PIL import Image
from scipy.io import wavfile

import anyquant as aq

# The default was chosen by its results on these models only.
CHOSEN_ON = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "distilbert/distilgpt2",
    "microsoft/resnet-50",
    "facebook/detr-resnet-50",
    "openai/whisper-tiny",
)
HELD_OUT = (
    "EleutherAI/pythia-70m",
    "google/flan-t5-small",
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "google/vit-base-patch16-224",
    "facebook/dinov2-small",
    "facebook/wav2vec2-base-960h",
)
PHOTOGRAPHS = (
    *("astronaut.png", "motorcycle_left.png", "coffee.png", "chelsea.png", "rocket.jpg"),
    *("camera.png", "coins.png", "clock_motion.png", "brick.png", "grass.png"),
)
COLUMNS = ("model", "half", "format", "MB", "of 16 bits", "damage", "agreement", "goal")
MOST_KL, LEAST_COSINE, MOST_SIZE = 0.03, 0.99, 0.65


def text_inputs(name, model, args):
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    paragraphs = [line for line in args.text.read_text("utf-8").splitlines() if len(line) > 400]
    for paragraph in paragraphs[:: max(len(paragraphs) // args.samples, 1)][: args.samples]:
        prompt = f"summarize: {paragraph}" if model.config.is_encoder_decoder else paragraph
        yield dict(tokenizer(prompt, return_tensors="pt", truncation=True, max_length=128))


def image_inputs(name, model, args):
    folder = Path(find_spec("skimage").origin).parent / "data"
    processor = hf.AutoImageProcessor.from_pretrained(name)
    is_detector = "Detection" in type(model).__name__
    smaller = {"size": {"shortest_edge": 400, "longest_edge": 667}} if is_detector else {}
    for file in PHOTOGRAPHS[: min(args.samples, 5) if is_detector else args.samples]:
        image = Image.open(folder / file).convert("RGB")
        yield dict(processor(image, return_tensors="pt", **smaller))


def speech_inputs(name, model, args):
    extractor = hf.AutoFeatureExtractor.from_pretrained(name)
    longest = sorted(args.speech.rglob("*.wav"), key=lambda path: -path.stat().st_size)
    for path in longest[: min(args.samples, 5)]:
        rate, samples = wavfile.read(path)
        yield dict(extractor(samples / 2**15, sampling_rate=rate, return_tensors="pt"))


INPUTS = {
    "input_ids": text_inputs,
    "pixel_values": image_inputs,
    "input_features": speech_inputs,
    "input_values": speech_inputs,
}


def with_decoder_inputs(model, inputs):
    """Give a decoder what the source model generates, so that both models predict the same text."""
    if not (model.config.is_encoder_decoder and model.can_generate()):
        return inputs
    whole = {"return_dict_in_generate": True, "max_new_tokens": 24}
    return {**inputs, "decoder_input_ids": model.generate(**inputs, **whole).sequences}


def overlap(first, second):
    """Return the intersection over union of pairs of boxes, each a centre and a size."""
    lows, highs = ([b[:, :2] + sign * b[:, 2:] / 2 for b in (first, second)] for sign in (-1, 1))
    common = (torch.minimum(*highs) - torch.maximum(*lows)).clamp(min=0).prod(-1)
    return common / (first[:, 2:].prod(-1) + second[:, 2:].prod(-1) - common)


def damage(expected, actual):
    """Return the cells that compare two lists of outputs, and whether they meet the goal."""

    def rows(key, of=lambda values: values.flatten(0, -2)):
        return [torch.cat([of(output[key]) for output in side]) for side in (expected, actual)]

    if "logits" not in expected[0]:
        cosines = torch.cosine_similarity(*rows("last_hidden_state", lambda x: x.mean(1)))
        cells = f"cosine {cosines.mean():.4f}", f"worst {cosines.min():.4f}"
        return cells, cosines.mean() >= LEAST_COSINE
    p, q = (logits.double().log_softmax(-1) for logits in rows("logits"))
    kl = (p.exp() * (p - q)).sum(-1).mean()
    agreement = f"top-1 {(p.argmax(-1) == q.argmax(-1)).double().mean():.1%}"
    if "pred_boxes" in expected[0]:
        is_object = p[:, :-1].exp().amax(-1) > 0.5  # The last class stands for no object.
        agreement += f", IoU {overlap(*rows('pred_boxes'))[is_object].mean():.3f}"
    return (f"KL {kl:.4f}", agreement), kl <= MOST_KL


@torch.no_grad()
def measure(name, output, args):
    report = aq.quantize_checkpoint(name, output, args.scheme)
    architectures = hf.AutoConfig.from_pretrained(name).architectures
    source = getattr(hf, architectures[0]).from_pretrained(name, dtype="auto")
    share = report.output_bytes / (report.source_bytes * 2 / source.dtype.itemsize)
    source = source.float()
    if report.format == "anyquant":
        quantized = aq.load_pretrained(output, dtype="float32")
    else:
        quantized = type(source).from_pretrained(output, dtype=torch.float32)
    samples = INPUTS[source.main_input_name](name, source, args)
    batches = [with_decoder_inputs(source, inputs) for inputs in samples]
    cells, is_good = damage(*([model(**b) for b in batches] for model in (source, quantized)))
    misses = ["damage"] * (not is_good) + ["size"] * (share > MOST_SIZE)
    goal = f"missed: {', '.join(misses)}" if misses else "met"
    return report.format, f"{report.output_bytes / 1e6:.1f}", f"{share:.1%}", *cells, goal


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*CHOSEN_ON, *HELD_OUT])
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--speech", type=Path, required=True)
    parser.add_argument("--samples", type=int, default=12, help="the most inputs for each model")
    parser.add_argument("--scheme", help="a scheme to compare the default with")
    args = parser.parse_args()
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|", flush=True)
    goals = set()
    for name in args.models:
        with TemporaryDirectory() as folder:
            row = measure(name, Path(folder, "out"), args)
        half = "chosen on" if name in CHOSEN_ON else "held out"
        print(f"| `{name}` | {half} |", " | ".join(row), "|", flush=True)
        goals.add(row[-1])
    return 0 if goals == {"met"} else 1


if __name__ == "__main__":
    sys.exit(main())
