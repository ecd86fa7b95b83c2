"""Speech from espeak-ng, and the log-mel features that Whisper takes."""

import io
import shutil
import subprocess
import wave

import numpy as np

from benchmarks.models import MissingModel

SENTENCES = (
    "The weather is very nice today, so we will walk to the station. "
    "Please remember to bring your ticket and a bottle of water. "
    "The train leaves in the morning, and we should be home before dinner."
)
RATE, SECONDS, WINDOW, HOP, BANDS = 16_000, 30, 400, 160, 80


def spoken(text: str) -> np.ndarray:
    """Samples between -1 and 1, at Whisper's rate."""
    if not shutil.which("espeak-ng"):
        raise MissingModel("there is no espeak-ng to speak to Whisper; `make espeak` installs it")
    sound = subprocess.check_output(["espeak-ng", "-v", "en-us", "-s", "150", "--stdout", text])
    with wave.open(io.BytesIO(sound)) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 2**15
        count = samples.size * RATE // file.getframerate()
    # Cutting the spectrum resamples without aliasing.
    return np.fft.irfft(np.fft.rfft(samples), count) * count / samples.size


def features(samples: np.ndarray) -> np.ndarray:
    """A batch of one spectrogram, padded with silence to the fixed length that Whisper takes."""
    padded = np.pad(np.pad(samples, (0, RATE * SECONDS - samples.size)), WINDOW // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[:-1:HOP]
    power = np.abs(np.fft.rfft(frames * np.hanning(WINDOW + 1)[:-1])) ** 2
    levels = np.log10(np.maximum(mel_filters() @ power.T, 1e-10))
    return np.float32((np.maximum(levels, levels.max() - 8) + 4) / 4)[None]


def mel_filters() -> np.ndarray:
    """Triangles of equal area on Slaney's scale: linear up to 1 kHz, and logarithmic above."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / step, BANDS + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * step))
    hertz = np.fft.rfftfreq(WINDOW, 1 / RATE)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    return np.array([np.interp(hertz, at, [0, 2 / (at[2] - at[0]), 0]) for at in corners])
