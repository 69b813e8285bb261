"""`report.html`: one self-contained page about an output.

The write tasks take a `survey` of the tokens that pass through them, so drawing the `page` reads no file.
"""
