"""Export the models whose makers publish no ONNX file: `-m benchmarks.export_models FOLDER`.

The exporter needs older libraries than the benchmarks do, so `make bench` runs this script in an
environment of its own. The folder's name says which model to write into it.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from optimum.exporters.onnx import main_export, onnx_export_from_model
from transformers import ViTConfig, ViTForImageClassification

from benchmarks.architectures import ARCHITECTURES, with_random_weights

PRETRAINED = {
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "text-generation-with-past"),
    "whisper-tiny": ("openai/whisper-tiny", "automatic-speech-recognition-with-past"),
}


def export(name: str, folder: Path) -> None:
    if name in ARCHITECTURES:
        network, picture = with_random_weights(name)
        folder.mkdir()
        settings = {"input_names": ["x"], "output_names": ["y"], "opset_version": 17}
        torch.onnx.export(network, (picture,), folder / "model.onnx", dynamo=False, **settings)
    elif name == "vit-small":
        torch.manual_seed(0)
        config = ViTConfig(
            hidden_size=384, num_attention_heads=6, intermediate_size=1536, num_labels=1000
        )
        model = ViTForImageClassification(config).eval()
        onnx_export_from_model(model, folder, task="image-classification", do_validation=False)
    else:
        repository, task = PRETRAINED[name]
        main_export(repository, folder, task=task, do_validation=False)


def main(folder: Path) -> None:
    # An interrupted export must leave no folder, or make would take it for a finished one.
    folder.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder.parent) as scratch:
        export(folder.name, unfinished := Path(scratch, folder.name))
        unfinished.rename(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
