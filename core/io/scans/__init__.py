"""Point-cloud readers, one module per format family. `load` imports each module on first use.

A reader has the signature `(data, options, with_colour) -> RawPointData`. For a bad file it raises
ValueError with the cause, or ProblemError if there is a specific remedy.
"""
