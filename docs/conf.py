"""Sphinx configuration. ``make docs`` builds the manual and runs every tutorial."""

import os
import warnings

project = "torchrl-vllm"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_gallery.gen_gallery"]
exclude_patterns = ["_build"]
html_theme = "furo"
html_title = project
html_show_copyright = False
myst_heading_anchors = 3
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
napoleon_use_ivar = True
sphinx_gallery_conf = {
    "examples_dirs": "../tutorials",
    "gallery_dirs": "tutorials",
    "ignore_pattern": r"toy\.py",
    "within_subsection_order": "FileNameSortKey",
    "download_all_examples": False,
    "abort_on_example_error": True,
    "capture_repr": (),
}
# The libraries' warnings and progress bars would bury what a tutorial prints.
warnings.showwarning = lambda *_: None
os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", DS_ACCELERATOR="cpu")
# Some tutorials fork, which is safe only while torch has started no thread pool.
os.environ["OMP_NUM_THREADS"] = "1"
