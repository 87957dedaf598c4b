import gc
import os
import shutil
import sys
from pathlib import Path

import pytest

# Before torch loads: tiny models gain nothing from threads, and the exactness tests are about the CPU.
os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process that a test starts would compile the trainer anew
os.environ["BICC_RCC_CURVES"] = "0"  # drawing curves.png takes longer than a tiny run
gc.set_threshold(100_000)  # by default, the collector walks all of torch and transformers again and again

TESTS = Path(__file__).resolve().parent


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from tiny import write_model

    return write_model(tmp_path_factory.mktemp("tiny"), tie_word_embeddings=True)


@pytest.fixture(scope="session")
def public_data():
    if not os.environ.get("BICC_RCC_DATA"):
        pytest.skip("BICC_RCC_DATA does not name a folder of benchmarks and model configs")
    return Path(os.environ["BICC_RCC_DATA"])


@pytest.fixture(scope="session", autouse=True)
def tests_are_no_scripts():
    """A test that watches one of our functions replaces it, which a run would record as a user's script."""
    from harness import code

    is_users = code._is_users
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(code, "_is_users", lambda path: path.parent != TESTS and is_users(path))
        yield


@pytest.fixture
def edit_ours(monkeypatch):
    """Makes one of the trainer's files read as edited. Neither the file nor the code that runs changes."""
    edited = {}
    read_bytes = Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: edited.get(path) or read_bytes(path))

    def edit(name, old="\nimport ", new="\nEDITED = 1\nimport "):
        path = TESTS.parent / name
        text = path.read_bytes().decode()
        assert old in text
        edited[path] = text.replace(old, new, 1).encode()

    return edit


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A user's working folder, with data, rewards, and a model that often writes a box such as \\boxed{1}."""
    folder = shutil.copytree(TESTS / "stored/inputs", tmp_path / "project")
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield folder
    for name, module in list(sys.modules.items()):  # the next test may have other files under the same names
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture(scope="session")
def finished(tiny, tmp_path_factory):
    """A run of five steps, each with a validation score and a checkpoint."""
    from tiny import BEST, flags

    import train

    folder = tmp_path_factory.mktemp("finished") / "out"
    train.main(flags(tiny, folder, **BEST, sample_groups=4))
    return folder


@pytest.fixture
def out(finished, tmp_path):
    """A copy of that run, which a test may change."""
    return shutil.copytree(finished, tmp_path / "out")
