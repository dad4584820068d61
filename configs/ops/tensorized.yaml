view_transform: tensorized
cross_attention: tensorized
sparse_conv: tensorized
branches: tensorized
decode: tensorized
nms: tensorized
layers: tensorized
row_selective: false
