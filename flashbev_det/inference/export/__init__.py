"""A model is exported as an ONNX file or an AOTInductor package, which runs without this project.

`examples` makes the frames that it is traced and checked on, `capacities` measures how many points and sites
it must hold, and `fixed_rig` and `raw_images` precompute what depends on the calibration. `exporter` traces
and checks it, and has `aoti` or `onnx_graph` write the file. `tensorrt` lists the limits that an ONNX graph
keeps to, and `run_model` is the script that is copied beside the file.
"""
