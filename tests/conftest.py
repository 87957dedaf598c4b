import gc
import os
from pathlib import Path

import pytest

# Before torch loads: tiny models gain nothing from threads, and the exactness tests are about the CPU.
os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process that a test starts would compile the trainer anew
os.environ["BICC_RCC_CURVES"] = "0"  # drawing curves.png takes longer than a tiny run
gc.set_threshold(100_000)  # by default, the collector walks all of torch and transformers again and again


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from tiny import write_model

    return write_model(tmp_path_factory.mktemp("tiny"), tie_word_embeddings=True)


@pytest.fixture(scope="session")
def public_data():
    if not os.environ.get("BICC_RCC_DATA"):
        pytest.skip("BICC_RCC_DATA does not name a folder of benchmarks and model configs")
    return Path(os.environ["BICC_RCC_DATA"])
