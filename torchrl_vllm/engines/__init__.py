"""Handles to vLLM engines.

A ``local`` or ``ray`` engine is started where ``placement`` says, within a ``budget``; a user's own ``LLM`` is
``attached``. Each is a ``base.Engine``, which checks a request's ``sampling`` and asks its ``backend``: ``hosted``
for those three, and ``http`` with ``http_stream`` for a ``vllm serve``. The pieces that come back make a
``completion``.
"""
