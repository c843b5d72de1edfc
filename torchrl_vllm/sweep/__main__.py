"""``python -m torchrl_vllm.sweep``"""

import os
import sys

os.execv(sys.executable, [sys.executable, "-m", "torchrl_vllm", "sweep", *sys.argv[1:]])
