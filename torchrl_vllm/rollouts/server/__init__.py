"""The server through which agents speak in their episodes.

``connections`` and ``bodies`` keep one client from hurting the others. The ``app`` finds a request's episode by its
key, and ``attempts`` tells a retry from a new request. Each ``protocol`` only translates: OpenAI's ``completions`` and
``responses``, ``anthropic``'s messages, and vLLM's ``tokens``.
"""
