"""`chat`: turns conversations into a chat template's text, and finds which of it is trained.

`columns` and `messages` read a record, `origin` finds the template, and `template` renders with it.
`transform` joins these, and `placement` fits it in among a source's other steps.
"""
