"""The files of a replay directory, and the room in them. ``docs/replay-internals.md`` describes the format."""
