# Arguments of Lightning's Trainer. A run ends at max_steps or max_epochs, whichever comes first.
accelerator: auto
devices: 1  # On each node. Under torchrun or srun, 1 and 1 stand for what was launched.
num_nodes: 1
strategy: auto
sync_batchnorm: false  # Whether batch norms take their statistics over all processes.
precision: bf16-mixed  # Or 16-mixed, or 32-true.
max_steps: ???  # Or null, to go by max_epochs alone.
max_epochs: null
accumulate_grad_batches: 1
gradient_clip_val: 10.0
val_check_interval: 10000  # Batches, counted across epochs. A run also validates at its end.
check_val_every_n_epoch: null  # Epochs; replaces val_check_interval.
limit_train_batches: null
limit_val_batches: null
num_sanity_val_steps: 0
log_every_n_steps: 20
deterministic: false
enable_progress_bar: true
