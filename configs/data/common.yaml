root: ???
version: null
sensors: null
train_split: null
split: null
classes: null
class_map: null
cameras: null
radars: null
scan_columns: null
scan_dtype: null
sectors: null
occupancy: null
batch_size: 8
num_workers: 8
gpu_decode: null
balance: false

# The files beside this one set those of the keys below that their sensor uses.
pipeline: camera
image_size: null
resize: null
crop_top: null
static_calibration: null
sweeps: null
intensity_scale: null
radar_sweeps: null
radar_filters: null
radar_span: null
point_rules: null

augment: true
augmentation:
  image_zoom: 0.0
  image_shift: 0.0
  image_rotation: 0.0
  image_flip: false
  image_colour: 0.0
  bev_zoom: 0.0
  bev_shift: 0.0
  bev_rotation: 0.0
  bev_tilt: 0.0
  bev_flip: false
  flip_axes: [x, y]
  flip_together: false
  any_reference: false
  paste: 0
  mix: 0
  mix_until: 1.0
  point_dropout: 0.0
  point_noise: 0.0
  lidar_gain: 0.0
  normal_shift: null
  undo_flips: null
  drop_cameras: 0.0
  drop_one_camera: 0.0
  drop_lidar: 0.0
  drop_radar: 0.0
