"""Scoring many models with one import of an engine, which is most of the cost of a start."""

import json
import os
import subprocess
from pathlib import Path

from benchmarks.engines import make_command
from tests.servers.client import ONE_THREAD
from tests.servers.reference import IDS


def score_all(engine, cases, folder):
    """For each case of `in_process_ENGINE.score`, its log-probabilities or the text of its error."""
    requests, results = folder / "cases.json", folder / "results.json"
    requests.write_text(
        json.dumps(
            {name: case if "text" in case else {"ids": IDS, **case} for name, case in cases.items()}, default=str
        )
    )
    command = make_command("run", engine, Path(__file__).with_name(f"in_process_{engine}.py"), requests, results)
    subprocess.run(command, env=os.environ | ONE_THREAD, check=True)
    return json.loads(results.read_text())
