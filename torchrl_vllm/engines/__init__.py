"""Handles to vLLM engines: in a child process, a Ray actor, an HTTP server, or the user's own ``LLM``.

May import ``worker`` (to host an engine), ``wire``, ``net`` and ``errors``.
"""
