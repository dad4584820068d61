view_transform: fused
cross_attention: fused
sparse_conv: fused
branches: fused
decode: fused
nms: fused
layers: fused
row_selective: true
