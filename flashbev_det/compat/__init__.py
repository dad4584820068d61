"""What keeps the configs, programs and checkpoints of earlier releases working."""
