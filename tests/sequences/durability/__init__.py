"""Random sequences of program edits and out-of-band operations, which must lose no guest data.

`model` holds the expected state, `edits` and `operations` change it, `runner` runs Pulumi,
`refusals` classifies and resolves each failed run, and `checker` compares the host with the model.
"""
