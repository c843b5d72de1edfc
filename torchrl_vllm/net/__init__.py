"""Requests over authenticated sockets, without pickle; threads and processes. It knows nothing of weights or rows.

Typed ``messages`` become ``frames``, which cross a ``channel`` into recycled ``memory``. A ``link`` pairs requests
with their answers, for an ``rpc`` server and its clients, or through ``aio`` on an event ``loop``. ``http`` speaks
to vLLM's server. ``threads``, ``process`` and ``ray`` start things. Torch's ranks meet in a ``store``, and share
values by ``collectives``.
"""
