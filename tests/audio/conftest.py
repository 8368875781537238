from pathlib import Path

import numpy as np
import pytest
import soundfile


@pytest.fixture(scope="session")
def prompt_directory(require_dependency):
    path = Path("/usr/share/asterisk/sounds/en_US_f_Allison")
    require_dependency(path.is_dir(), "Debian's asterisk-core-sounds-en-wav")
    return path


@pytest.fixture(scope="session")
def speech_samples(prompt_directory):
    """8 kHz audio of "thank you" and "please leave your message...", each after 2 s of silence."""
    first, _ = soundfile.read(prompt_directory / "auth-thankyou.wav")
    second, _ = soundfile.read(prompt_directory / "vm-intro.wav")
    return np.concatenate([np.zeros(16000), first, np.zeros(16000), second[:17000]])


@pytest.fixture
def write_audio(tmp_path):
    """A function that writes a sound file under `tmp_path` and returns its path."""

    def write(name, samples, sample_rate=8000, subtype="PCM_16"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, samples, sample_rate, subtype)
        return path

    return write
