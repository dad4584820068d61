# Hydra's own settings, for every verb.
defaults:
  - _self_
  - override hydra/job_logging: stdout
  - override hydra/hydra_logging: disabled

output_dir: ${unused:outputs/${verb:}/${now:%Y-%m-%d_%H-%M-%S}}

hydra:
  # `held` locks the folder before Hydra writes to it.
  run:
    dir: ${held:${output_dir}}
  sweep:
    dir: ${held:${output_dir}}
  output_subdir: null
  help:
    template: |
      ${hydra.help.header}
      Settings, with their values (change one with key=value):
      ${keys:}
      ${hydra.help.footer}
    footer: "Run several values of a key with -m key=a,b. Print the settings of a command with --cfg job."
