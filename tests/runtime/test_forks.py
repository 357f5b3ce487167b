import json
import os
import subprocess
import sys
from pathlib import Path

REFUSED = {
    "state in use": "Another thread was using this program",
    "lazy in use": "Another thread was using the lazy device",
    "module with state": "Load it again",
    "lazy result on vulkan": "Read it before the fork",
}


def test_in_a_forked_process_each_use_works_or_is_refused_at_once():
    script = Path(__file__).with_name("forked.py")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, script.parents[1:3]))}
    found = json.loads(subprocess.check_output([sys.executable, script], env=environment))
    for use, remedy in REFUSED.items():
        assert remedy in found.pop(use)
    assert found == dict.fromkeys(found, "right") and len(found) == 12
