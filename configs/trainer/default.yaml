# Arguments of Lightning's Trainer. A run ends at max_steps or max_epochs, whichever comes first.
# Without either, it ends at max_samples.
accelerator: auto
devices: 1
num_nodes: 1
strategy: auto
sync_batchnorm: false
precision: bf16-mixed
max_steps: ???
max_epochs: null
max_samples: null
accumulate_grad_batches: 1
gradient_clip_val: 10.0
val_check_interval: 10000
check_val_every_n_epoch: null
limit_train_batches: null
limit_val_batches: null
num_sanity_val_steps: 0
log_every_n_steps: 20
deterministic: false
enable_progress_bar: true
logger: null
callbacks: null
