"""
A sweep
=======

``torchrl-vllm sweep`` runs a script's ``main(hparams)`` as trials on Ray. With no script, it sweeps
``torchrl-vllm train``. This one tunes gradient descent on a bowl, so that a trial takes seconds.
"""

# %%
# The script and the sweep file
# -----------------------------
# The file has trlx's format. ``asha`` stops a trial that falls behind the others.

import csv
import subprocess
import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt

scratch = tempfile.TemporaryDirectory()
folder = Path(scratch.name)
(folder / "bowl.py").write_text("""
from torchrl_vllm.sweep import report

def main(hparams):
    x = 1.0
    for _ in range(9):
        x -= hparams["optimizer.lr"] * 2 * x
        report({"loss": x * x})
""")
(folder / "sweep.yml").write_text("""
tune_config: {mode: min, metric: loss, search_alg: random, scheduler: asha, num_samples: 6}
optimizer.lr: {strategy: loguniform, values: [1e-3, 0.4]}
""")

# %%
# Run it
# ------
# Without ``--server_address`` it starts a private Ray. The same command resumes an interrupted sweep.

command = [
    sys.executable,
    "-m",
    "torchrl_vllm.sweep",
    "--config",
    "sweep.yml",
    "--output_dir",
    "out",
    "-y",
    "bowl.py",
]
subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
print((folder / "out" / "best.yaml").read_text())

# %%
# The results
# -----------
# ``report.html``, beside ``results.csv``, has learning curves, parallel coordinates and parameter importance.

trials = list(csv.DictReader((folder / "out" / "results.csv").read_text().splitlines()))
for status, marker in (("done", "o"), ("stopped", "x")):
    points = [(float(t["optimizer.lr"]), float(t["loss"])) for t in trials if t["status"] == status]
    plt.loglog([x for x, _ in points], [y for _, y in points], marker, label=status)
plt.xlabel("learning rate")
plt.ylabel("last loss")
plt.legend()
scratch.cleanup()
