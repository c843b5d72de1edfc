"""The first rank's side of a sync: all that is decided.

The ``options`` are resolved once. The ``fleet`` has a ``session`` with each engine, and ``rank_links`` reach the
other ranks; both kinds are ``peers``. ``agreement`` settles what travels, ``capture`` has the ranks copy it into one
of the ``versions``, and the ``publisher`` hands that to ``delivery``. ``routes`` chooses each engine's way:
``staging``, with the ``planner`` for relays, or ``streams``. ``retries`` judges a failure, and the caller gets a
``report``.

``verify`` proves the result. ``server`` is the parameter server's process, which uses the same publisher;
``store_servers`` are those that write a store, or follow one.
"""
