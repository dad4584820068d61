view_transform: tensorized
sparse_conv: tensorized
branches: tensorized
decode: tensorized
nms: tensorized
row_selective: false
