import re
import subprocess
import sys

import pytest

from tests.support.material import ROOT


@pytest.mark.exhaustive
def test_the_mask_lowers_distilgpt2s_loss_on_fineweb(corpus):
    pytest.importorskip("torch")
    options = ["--where", "source=fineweb", "--documents", "2", "--tokens", "128"]
    command = [sys.executable, "examples/mask_loss.py", corpus / "web/web_000.parquet", *options]
    output = subprocess.check_output(command, cwd=ROOT, text=True)
    plain, masked = map(float, re.findall(r"the mask: +(\S+)", output))
    assert 2 < masked < plain < 6
