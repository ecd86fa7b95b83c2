"""Real networks beside ONNX Runtime. `make test` runs a few, and `make models` all."""

import subprocess
import sys

import numpy as np
import pytest

import strida as sd
from benchmarks import generation, models, quantised, speech
from benchmarks.feeds import story_prompt
from benchmarks.models import LINES, page_of_text, pages, pictures, sentences
from tests.support.gpus import guarded_if_possible
from tests.support.onnx_models import fed, in_onnxruntime

whole_run = pytest.mark.long
ENGINES = ("strida.onnx", "onnxruntime")


def case(name, build, *feeds, is_quick=False):
    return pytest.param(build, feeds, id=name, marks=() if is_quick else whole_run)


CASES = [
    case(
        "resnet18",
        lambda: models.resnet(18),
        pictures(1, 3, 224, 224),
        pictures(3, 3, 97, 130),
        is_quick=True,
    ),
    case("resnet50", lambda: models.resnet(50), pictures(1, 3, 224, 224), pictures(3, 3, 97, 130)),
    case("minilm", models.minilm, sentences(1, 128), sentences(3, 17), is_quick=True),
    case("detector", lambda: models.rapidocr("det"), pages(640, 640), pages(416, 160)),
    case("classifier", lambda: models.rapidocr("cls"), pages(192, 48), pictures(5, 3, 48, 160)),
    case("recogniser", lambda: models.rapidocr("rec"), pages(320, 48), pictures(3, 3, 48, 203)),
    *(
        case(
            name,
            lambda name=name: models.light(name),
            pictures(1, 3, 224, 224),
            is_quick=name in ("shufflenet", "squeezenet"),
        )
        for name in models.LIGHT
    ),
    *(
        case(name, lambda name=name: models.vision(name), pictures(1, 3, side, side))
        for name, (_, side) in models.VISION.items()
    ),
]


def relative_error(result, expected):
    return np.abs(result - expected).max() / np.abs(expected).max()


@pytest.mark.parametrize(("build", "feeds"), CASES)
@pytest.mark.slow
def test_it_agrees_with_onnxruntime_and_has_no_host_step(build, feeds):
    model = sd.onnx.load(content := build())
    for arrays in feeds:
        named = {x.name: array for x, array in zip(model.inputs, arrays, strict=True)}
        for result, expected in zip(
            model.apply({}, named), in_onnxruntime(content, *arrays), strict=True
        ):
            assert result.shape == expected.shape and np.unique(expected).size > 1
            assert relative_error(np.asarray(result), expected) < 1e-4
    assert [step.name for step in model.profile(named).steps if step.is_host] == []


@pytest.mark.parametrize(
    ("build", "feeds"),
    [
        case("resnet18", lambda: models.resnet(18), pictures(2, 3, 65, 70), is_quick=True),
        case("minilm", models.minilm, sentences(2, 19), sentences(3, 22), is_quick=True),
    ],
)
def test_a_gpu_agrees_with_the_cpu_and_has_no_host_step(gpu, build, feeds):
    content, gpu = build(), guarded_if_possible(gpu)
    on_cpu, on_gpu = (sd.onnx.InferenceSession(content, device=d) for d in ("cpu", gpu))
    for arrays in feeds:
        assert relative_error(*fed(on_gpu, arrays), *fed(on_cpu, arrays)) < 1e-4
    named = {x.name: array for x, array in zip(on_cpu.get_inputs(), arrays, strict=True)}
    steps = sd.onnx.load(content).profile(named, device=gpu).steps
    assert steps and [step.name for step in steps if step.is_host] == []


@whole_run
def test_the_detector_agrees_on_its_scores():
    """They share a result with coordinates in the hundreds, which would hide their errors."""
    content, arrays = models.vision("yolo"), pictures(1, 3, 640, 640)
    (ours,) = fed(sd.onnx.InferenceSession(content), arrays)
    (theirs,) = in_onnxruntime(content, *arrays)
    assert relative_error(ours[:, 4:], theirs[:, 4:]) < 1e-4


@whole_run
def test_quantised_minilm_is_as_close_as_rounding_allows():
    """A last digit can tip a rounding to 8 bits, so the yardstick is what quantising costs."""
    quantised, arrays = models.minilm("model_quantized"), sentences(2, 40)
    (ours,), (theirs,) = (
        fed(sd.onnx.InferenceSession(quantised), arrays),
        in_onnxruntime(quantised, *arrays),
    )
    (exact,) = in_onnxruntime(models.minilm(), *arrays)
    cost = np.linalg.norm(theirs - exact)
    assert np.linalg.norm(ours - theirs) < 0.6 * cost and np.linalg.norm(ours - exact) < 1.05 * cost


@pytest.mark.long
@pytest.mark.parametrize("case", [*quantised.NETWORKS, *quantised.DECODERS], ids=lambda c: c.name)
def test_a_quantised_model_is_as_close_to_its_float_form_as_in_onnxruntime(case):
    assert quantised.measure_errors(case, threads=2)["error ratio"] < 1.1


@whole_run
def test_smollm2_writes_the_same_text():
    ours, theirs = (
        generation.continuation(models.session(engine, models.smollm2(), 2), story_prompt(), 100)
        for engine in ENGINES
    )
    assert ours == theirs and "lighthouse" in models.tokenizer("smollm2").decode(ours)


@whole_run
def test_whisper_hears_the_same_words():
    features = speech.features(speech.spoken(speech.SENTENCES))
    ours, theirs = (
        generation.transcript(models.whisper_sessions(engine, 2), features) for engine in ENGINES
    )
    assert ours == theirs
    # The tiny model mishears a few words of this synthetic voice, on any engine.
    assert "walk to the station" in models.tokenizer("whisper-tiny").decode(ours)


@whole_run
def test_rapidocr_reads_the_same_text_after_install(tmp_path):
    page_of_text(420, 170).save(tmp_path / "page.png")
    read = (
        "import onnxruntime, rapidocr; found = rapidocr.RapidOCR()('page.png');"
        "print(found.txts, found.boxes.tolist(), [round(s, 3) for s in found.scores]);"
        "print(onnxruntime.InferenceSession.__module__)"
    )
    theirs, ours = (
        subprocess.check_output(
            [sys.executable, "-c", first + read], cwd=tmp_path, text=True
        ).splitlines()
        for first in ("", "import strida; strida.onnx.install();")
    )
    assert ours[-1].startswith("strida") and not theirs[-1].startswith("strida")
    assert ours[-2] == theirs[-2] and LINES[0] in ours[-2]
