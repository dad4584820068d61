root: ???  # The folder that holds samples/ and v1.0-*/.
version: null  # By default, the first there of v1.0-trainval, v1.0-mini and v1.0-test.
train_split: null  # By default, the version's training split.
split: null  # What to validate on; by default, the version's validation split.
# Either split may be a name, also from VERSION/splits.json, or a list of scenes.
classes: null  # By default nuScenes' ten. Else a list of names, in which an inner list is a group.
cameras: null  # By default, all that the dataset has.

batch_size: 8  # On each device.
num_workers: 8
balance: false  # Resample the training split, so that each class brings equally many samples.
augment: true
