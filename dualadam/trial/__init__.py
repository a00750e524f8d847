"""`python -m dualadam trial`: the first steps of a script, with and without dualadam.

`command` starts the script several times through `runs`, and `verdict` compares what they leave.
Within each run, `start` sets up an `observer`. That counts the steps, which `in_torch` and
`in_keras` tell it of, and then ends the process. `saving` ends it earlier if the script is about to
overwrite a file, and enters in a `journal` what is to be undone afterwards. `findings` is what the
two sides exchange, and `processes` sees that none outlives its run.
"""
