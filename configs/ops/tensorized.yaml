view_transform: tensorized
sparse_conv: tensorized
decode: tensorized
nms: tensorized
row_selective: false
