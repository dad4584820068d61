root: ???  # The folder that holds samples/ and v1.0-*/.
version: null  # By default, the first there of v1.0-trainval, v1.0-mini and v1.0-test.
train_split: null  # By default, the version's training split.
split: null  # What to validate on; by default, the version's validation split.

image_size: [256, 704]  # Height and width. An image is shrunk until it just covers this, then cut.
crop_top: 1.0  # The share of the spare rows that is cut from the top, where the sky is.
batch_size: 8  # On each device.
num_workers: 8

augment: true
augmentation:  # Each is drawn evenly from plus to minus its value; a flip half of the time.
  image_zoom: 0.2
  image_shift: 0.1  # As a share of the image's size.
  image_rotation: 5.0  # Degrees.
  image_flip: true
  bev_zoom: 0.1
  bev_shift: 0.5  # Metres.
  bev_rotation: 45.0  # Degrees.
  bev_flip: true
