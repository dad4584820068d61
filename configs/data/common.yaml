root: ???  # The folder that holds samples/ and v1.0-*/.
version: null  # By default, the first there of v1.0-trainval, v1.0-mini and v1.0-test.
train_split: null  # By default, the version's training split.
split: null  # What to validate on; by default, the version's validation split.

batch_size: 8  # On each device.
num_workers: 8
balance: false  # Resample the training split, so that each class brings equally many samples.
augment: true
