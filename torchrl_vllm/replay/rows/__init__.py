"""Rows in their three forms: TensorDicts, columns, and bytes. Touches no file and no socket."""
