"""Versions in a folder or an object store. ``docs/store.md`` has the format.

``objects`` are read and written with deadlines. Each version has one of the ``records``, which names its parts.
The ``reader`` rebuilds a version from those, and ``export`` makes a model's folder of it. The ``writer`` holds the
store's ``claim``, and works through the parameter server's ``backlog``.
"""
