_target_: flashbev_det.models.ImageEncoder
backbone: resnet50.tv_in1k  # A timm name.
pretrained: true  # Download its ImageNet weights.
neck_channels: 512
channels: ${model.channels}
pyramid: false  # Also sample the stride-16 map.
