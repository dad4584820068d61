_target_: flashbev_det.models.ImageEncoder
backbone: resnet50.tv_in1k
pretrained: true
neck_channels: 512
channels: ${model.channels}
pyramid: false
