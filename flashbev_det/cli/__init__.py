"""Each verb of the `flashbev` command is a module, which also runs as `python -m flashbev_det.cli.VERB`.

`main` picks the verb, and `program` runs it with the help of `quoting`, `recipes`, `composing`, `help` and
`folders`. None of these imports torch.
"""
