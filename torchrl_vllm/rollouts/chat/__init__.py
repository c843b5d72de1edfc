"""Between messages and tokens, under any chat template. Nothing here knows a client's protocol.

On the way in, ``messages`` are tidied, ``rendering`` hands them to the template as it wants them, ``encoding`` keeps
outside text from becoming control tokens, and ``template`` gives the ids of a conversation or of what a turn adds.
``switches`` turns a request's wishes into the template's variables, and ``grammar`` holds a reply to its form.

On the way out, ``replies`` reads what was sampled into reasoning, text and ``calls``, whose values are ``literals``.
Both go by the ``form`` that ``probing`` learns from the template's own renderings. A ``trial`` checks that, and
otherwise tries other ``parsers``.
"""
