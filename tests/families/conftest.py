import os
from pathlib import Path

import pytest

from tests.families import checks

SMALL_SET = Path(__file__).parents[1] / "data" / "families"
FOLDERS = sorted(Path(os.environ.get("QX_FAMILIES") or SMALL_SET).absolute().glob("gguf-*"))


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name)
def sample(request):
    return checks.Sample(request.param)
