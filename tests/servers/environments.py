"""Running a script in the environment that `make test-servers` builds for vLLM, SGLang or speculators."""

import os
import subprocess
from pathlib import Path

from tests.support import ROOT

SETTINGS = {
    # Nothing is reported or looked up. Without an address, the servers find their own by aiming a socket outside.
    "DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    # Kernels that were written for a GPU run in Triton's interpreter.
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "TORCHDYNAMO_DISABLE": "1",
    # The packages are installed uncompiled, and each run would otherwise compile thousands of modules.
    "PYTHONDONTWRITEBYTECODE": "",
}


def run_in(name, script, *args, timeout=600):
    """Run a script of this folder in the environment `name`, which has no arrowfeed, and return what it printed."""
    command = [ROOT / f".venv-{name}/bin/python", Path(__file__).parent / script, *map(str, args)]
    environment = {**os.environ, **SETTINGS}
    done = subprocess.run(command, env=environment, timeout=timeout, text=True, capture_output=True)
    assert done.returncode == 0, f"{done.stdout[-2000:]}\n{done.stderr[-6000:]}"
    return done.stdout
