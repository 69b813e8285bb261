"""`chat`: turns conversations into a chat template's text, and finds which of it is trained.

Start at `transform`. `placement` fits it in among a source's other steps.

    reading a record        columns, messages
    finding the template    origin, and `stored` for that of an earlier output
    running it              template, which compiles it (`tracing`) within limits (`sandbox`)
    learning its habits     probes, reply_probes, message_form
    the ranges of a text    turns for the trained ones, forgery for the literal ones
"""
