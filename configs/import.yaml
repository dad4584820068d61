defaults:
  - program
  - _self_

source: ???
format: null
labels: null
val_share: null
labelled: null
empty_frames: false
rate: null
tolerance: null
lidar_height: null

bag:
  lidars: null
  cameras: null
  radars: null
  ego_frame: null
  poses: null
  mounts: null

data:
  scan_columns: null
  scan_dtype: null

hydra:
  help:
    header: |
      Write your own recordings as a dataset in nuScenes' format into output_dir. A folder's images and LiDAR
      scans are linked, and a bag's are unpacked. Labels may be added later.

        flashbev import source=drive.mcap rate=2 output_dir=drive
        flashbev import source=drive labels=boxes.csv output_dir=drive_labelled
        flashbev import source=recordings output_dir=yard
        flashbev import source=/data/kitti format=kitti output_dir=kitti

      format=folder needs only one sensor:

        rig.yaml              cameras as in a frame file, without image; lidar: {name, translation, rotation};
                              lidars:, radars: lists of such; optionally stationary:, labelled: and scenes:
        <sensor>/<frame>.jpg  or .png; scans as .pcd, .ply, .npy or .bin
        boxes.csv             frame, class, x, y, z, length, width, height, yaw [, vx, vy, track]
        frames.csv            frame [, scene, split, timestamp, x, y, z, qw, qx, qy, qz]

      Boxes are in the ego frame (x forward, y left, z up), in metres and radians, with z at their centre.
