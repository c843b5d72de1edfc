"""``python -m torchrl_vllm``, for launchers that want a module."""

from .cli import main

raise SystemExit(main())
