view_transform: fused
sparse_conv: fused
branches: fused
decode: fused
nms: fused
row_selective: true
